"""A scripted model for agents that call one another: each prompt names the plan that its agent follows."""

from warmloop.testing import Say, Use


def ask(tool, prompt):
    return Use(tool, {"prompt": prompt})


def _lines(block):
    """A fork gets its prompt as a line of a result."""
    parts = block["content"] if block["type"] == "tool_result" else [block]
    return [line for part in parts for line in part.get("text", "").splitlines()[:2]]


def following(**plans):
    """After the last step of a plan, the model repeats the results that it last got."""

    def model(turn):
        step = 0
        for message in reversed(turn.body["messages"]):
            blocks = message["content"]
            if plan := next((line for each in reversed(blocks) for line in _lines(each) if line in plans), None):
                break
            step += any(each["type"] == "tool_use" and each["name"] != "search_tools" for each in blocks)
        steps = plans[plan]
        return steps[step] if step < len(steps) else Say(f"{plan}({' '.join(each.text for each in turn.results)})")

    return model
