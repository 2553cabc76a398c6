"""Folders of skills for tests."""


def write_skill(folder, name, instructions="Do it well.", description=None):
    (skill := folder / name).mkdir(parents=True, exist_ok=True)
    about = description or f"Use for {name.replace('-', ' ')}."
    (skill / "SKILL.md").write_text(f"---\nname: {name}\ndescription: {about}\n---\n\n{instructions}\n")
    return skill
