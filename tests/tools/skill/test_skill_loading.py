import os

import pytest
from skill_kit import write_skill

from warmloop import ConfigError, ToolError
from warmloop.tools import skills

CLEAN = "---\nname: pdf\ndescription: Fill in forms.\n---\n\n# PDF\n\nCafé.\n\n---\n\nThe end.\n"


def written(folder, data):
    (folder / "pdf").mkdir()
    (folder / "pdf/SKILL.md").write_bytes(data if isinstance(data, bytes) else data.encode())
    return skills(folder)


def about(tool):
    return tool.description.partition(" (A skill")[0]


def names(tools):
    return [tool.name for tool in tools]


async def instructions(tool):
    return (await tool.handler({})).blocks[0]["text"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.rstrip(),
        CLEAN.replace("---\n", "---  \n", 2),
        CLEAN.replace("name: pdf\n", ""),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("in forms.", "in\nwhen_to_use: forms."),
        CLEAN.replace("name: pdf", "# A comment\nname: 'pdf' # and another"),
        CLEAN.replace("name: pdf", "name: pdf\nargument-hint: [file] [pages]\nallowed-tools: Bash(git:*) Read"),
        CLEAN.replace("name: pdf", "name: pdf\ncompatibility: Needs: poppler\nmetadata:\n  description: x\n  v: 1.0"),
        CLEAN.replace("name: pdf", "name: pdf\nx: !!python/object/apply:os.abort []"),
    ],
)
async def test_a_file_as_people_save_it_is_the_same_skill(tmp_path, caplog, text):
    [tool] = written(tmp_path, text)
    assert (tool.id, about(tool), caplog.text) == ("mcp__skills__pdf", "Fill in forms.", "")
    assert await instructions(tool) == "# PDF\n\nCafé.\n\n---\n\nThe end."


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Use when: a form, or: a scan", "Use when: a form, or: a scan"),
        ("Forms in C# and issue #12", "Forms in C# and issue #12"),
        ("*Always* use `pdf` for 100%", "*Always* use `pdf` for 100%"),
        ("One: line\n  and: another", "One: line and: another"),
        ("\n  On the next: line\n  and on", "On the next: line and on"),
        ('"Say \\"form\\": now"', 'Say "form": now'),
        ("'It''s: quoted'", "It's: quoted"),
        (">-\n  Folded: a\n  b", "Folded: a b"),
        ("|\n  Literal\n  --- b", "Literal --- b"),
        ("yes", "yes"),
        ("处理：表格", "处理：表格"),
    ],
)
def test_a_description_is_read_as_it_was_meant(tmp_path, typed, meant):
    [tool] = written(tmp_path, f"---\ndescription: {typed}\nname: forms\n---\nGo.")
    assert (tool.name, about(tool)) == ("forms", meant)


MALFORMED = [
    ("", "doesn't begin with front matter"),
    ("# PDF\n" + CLEAN, "doesn't begin with front matter"),
    ("---\nname: pdf\n", "no closing line"),
    ("---\n---\nGo.", "has no fields"),
    ("---\nname: pdf\n---\nGo.", "has no description"),
    ("---\ndescription:\nname: pdf\n---\nGo.", "has no description"),
    ("---\ndescription: [TODO]\n---\nGo.", "description must be text, not a list"),
    (
        "---\ndescription: 'Open\nname: pdf\n---\nGo.",
        'not valid YAML: found unexpected end of stream, at "desc',
    ),
    ("---\nname: pdf\ndescription: 'It's'\n---\nGo.", "at \"description: 'It's'\""),
    ("---\ndescription: A \x01\n---\nGo.", "control characters"),
    ("---\ndescription: A\nx: " + "[" * 9_000 + "]" * 9_000 + "\n---\nGo.", "not valid YAML"),
    ("---\ndescription: " + "a" * 20_000 + "\n---\nGo.", "more than 20,000 characters"),
    ("---\nname: ../up\ndescription: A\n---\nGo.", "its name, '../up', must be"),
    ("---\ndescription: A\n---\n\n", "no instructions"),
    (CLEAN + "a" * 1_000_000, "more than 1,000,000 bytes"),
    (CLEAN.encode("utf-16"), "not saved as UTF-8"),
    (CLEAN.encode("cp1252"), "not saved as UTF-8"),
]


@pytest.mark.parametrize(("data", "cause"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_skill_is_skipped_with_its_cause(tmp_path, caplog, data, cause):
    write_skill(tmp_path, "sound")
    assert names(written(tmp_path, data)) == ["sound"]
    [warning] = caplog.messages
    assert "pdf/SKILL.md" in warning
    assert cause in warning


def test_a_pipe_and_a_broken_link_are_skipped(tmp_path, caplog):
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/SKILL.md")
    (tmp_path / "gone").symlink_to("nowhere")
    assert skills(tmp_path) == []
    assert "gone': it can't be read (No such file" in caplog.messages[0]
    assert "pipe/SKILL.md': it is not a file" in caplog.messages[1]


def test_skills_are_found_in_groups_and_through_links_but_once(tmp_path, caplog):
    folder = tmp_path / "skills"
    write_skill(write_skill(folder, "outer") / "examples", "inner")
    for group in ("team/office", ".git", "node_modules", "a/b/c/d"):
        write_skill(folder / group, group.strip(".").replace("/", "-"))
    (folder / "README.md").write_text("Ours.")
    (folder / "link").symlink_to(write_skill(tmp_path, "linked"))
    (folder / "team/loop").symlink_to(folder)
    assert names(skills(folder, tmp_path / "linked", folder)) == ["linked", "outer", "team-office"]
    assert names(skills(folder / "outer")) == ["outer"]
    assert not caplog.messages


async def test_the_first_of_two_with_one_name_is_used(tmp_path, caplog):
    write_skill(tmp_path / "project", "pdf", "The project's.")
    write_skill(tmp_path / "home", "pdf", "The user's.")
    [tool] = skills(tmp_path / "project", tmp_path / "home")
    assert await instructions(tool) == "The project's."
    assert "project/pdf/SKILL.md' has the name 'pdf' already" in caplog.text


def test_a_skill_that_only_a_person_may_start_is_left_out(tmp_path):
    assert written(tmp_path, CLEAN.replace("name: pdf", "disable-model-invocation: True")) == []


def test_a_wrong_folder_is_named(tmp_path, caplog):
    with pytest.raises(ConfigError, match=r"no folder of skills at .*skils"):
        skills(tmp_path / "skils")
    with pytest.raises(ConfigError, match=r"no folder of skills at .*~no-such-user"):
        skills("~no-such-user")
    with pytest.raises(ConfigError, match="must be a path, not a list"):
        skills([tmp_path])
    assert skills(tmp_path) == []
    assert "Found no SKILL.md" in caplog.text


async def test_instructions_are_read_when_they_are_used(tmp_path, monkeypatch):
    skill = write_skill(tmp_path / "skills", "pdf", "Old.")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(skill)
    tools = [*skills("~/skills"), *skills(".."), *skills(".")]
    monkeypatch.chdir("/")
    write_skill(tmp_path / "skills", "pdf", "New.")
    assert [await instructions(tool) for tool in tools] == ["New."] * 3
    (skill / "SKILL.md").unlink()
    with pytest.raises(ToolError, match="not a file"):
        await instructions(tools[0])
