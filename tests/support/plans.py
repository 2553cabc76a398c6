"""A scripted model for agents that call one another: each prompt names the plan that its agent follows."""

from warmloop.testing import Say, Use


def ask(tool, prompt):
    return Use(tool, {"prompt": prompt})


def following(**plans):
    """After the last step of a plan, the model repeats the results that it last got."""

    def model(turn):
        step = 0
        for message in reversed(turn.body["messages"]):
            blocks = message["content"]
            if plan := next((each["text"] for each in reversed(blocks) if each.get("text") in plans), None):
                break
            step += any(each["type"] == "tool_use" and each["name"] != "search_tools" for each in blocks)
        steps = plans[plan]
        return steps[step] if step < len(steps) else Say(f"{plan}({' '.join(each.text for each in turn.results)})")

    return model
