import os

import pytest
from PIL import Image
from skill_kit import write_skill

from warmloop import ToolError
from warmloop.tools import skills
from warmloop.tools.skill.files import MAX_MEDIA_BYTES, PART_BYTES


@pytest.fixture
def folder(tmp_path):
    """A skill that is installed as a link, beside a secret."""
    skill = write_skill(tmp_path / "store", "pdf")
    (skill / "references").mkdir()
    (skill / "references/forms.md").write_bytes(b"\xef\xbb\xbfOne\r\nTwo")
    for outside in (tmp_path / "store", tmp_path / "store/pdf-private", tmp_path / "skills"):
        outside.mkdir(exist_ok=True)
        (outside / "secret").write_text("hunter2")
    (tmp_path / "skills/pdf").symlink_to(skill)
    return tmp_path / "skills/pdf"


@pytest.fixture
def read(folder):
    [tool] = skills(folder.parent)

    async def read(resource, **more):
        [block] = (await tool.handler({"resource": resource, **more})).blocks
        return block.get("text", block)

    return read


async def test_a_file_is_read_however_the_model_spells_it(folder, read):
    (folder / "alias").symlink_to("references")
    for name in ("references/", "./references/", "references\\", "alias/", f"{folder}/references/", "x/../references/"):
        assert await read(f"{name}forms.md") == "One\nTwo"
    assert await read("references") == "references/forms.md"
    assert await read("SKILL.md") == await read("")


async def test_nothing_outside_the_folder_is_read_or_listed(folder, read, tmp_path):
    (folder / "file").symlink_to(tmp_path / "store/secret")
    (folder / "up").symlink_to("..")
    (folder / "twin").symlink_to("../pdf-private")
    outside = ("../secret", "..\\secret", "references/../../secret", f"{tmp_path}/store/secret", "..", "../absent")
    for name in (*outside, "file", "up", "up/secret", "twin/secret"):
        with pytest.raises(ToolError, match="outside the skill's folder"):
            await read(name)
    assert (await read("")).endswith("None is run.]\nreferences/forms.md")


async def test_hidden_files_and_odd_names_get_an_error(folder, read):
    (folder / ".env").write_text("KEY=hunter2")
    (folder / "loop").symlink_to("loop")
    (link := folder / "settings").symlink_to(".env")
    for name in ("references/../.env", "settings"):
        with pytest.raises(ToolError, match="Hidden"):
            await read(name)
    link.unlink()
    with pytest.raises(ToolError, match=r"no such file. It has:\nSKILL.md\nreferences/forms.md$"):
        await read("forms.md")
    os.mkfifo(folder / "pipe")
    for name in ("pipe", "loop", "a\0b", "a" * 5_000, "\ud800"):
        with pytest.raises(ToolError, match=r"no such file|can't be read"):
            await read(name)


async def test_a_script_is_only_text(folder, read, tmp_path):
    command = f"touch {tmp_path}/ran"
    (folder / "run.sh").write_text(f"#!/bin/sh\n{command}")
    (folder / "run.sh").chmod(0o755)
    write_skill(folder.parent, "pdf", f"!`{command}`")
    assert (await read("")).startswith(f"!`{command}`")
    assert (await read("run.sh")).endswith(command)
    assert not (tmp_path / "ran").exists()


async def test_images_and_pdfs_are_shown_and_other_binaries_described(folder, read):
    for name in ("a.png", "a.jpg", "a.gif", "a.webp", "a.pdf"):
        Image.new("RGB", (8, 8)).save(folder / name)
        assert (await read(name))["source"]["media_type"].endswith(name[2:].replace("jpg", "jpeg"))
    (folder / "font").write_bytes(b"\0\1" * 50)
    (folder / "empty").touch()
    os.truncate(folder / "a.png", MAX_MEDIA_BYTES + 1)
    assert (await read("font")).startswith("[A binary file of 100 bytes.")
    assert (await read("a.png")).startswith("[A binary file of 20,000,001 bytes.")
    assert await read("empty") == "[The file is empty.]"


async def test_a_huge_text_is_read_in_parts_that_lose_nothing(folder, read):
    text = "a" + "🙂é" * (PART_BYTES * 2 // 5)
    (folder / "data.txt").write_text(text)
    parts = [(await read("data.txt", part=number)).split("\n") for number in (1, 2, 3)]
    assert parts[1][0].startswith("[Part 2 of 3.")
    assert "".join(body for _, body in parts) == text
    with pytest.raises(ToolError, match="last part of that file is 3"):
        await read("data.txt", part=4)


async def test_a_long_list_of_files_is_cut_and_can_be_narrowed(folder, read):
    (folder / "assets").mkdir()
    for number in range(150):
        (folder / f"assets/{number}.svg").touch()
    assert (await read("")).count(".svg") == 99
    assert (await read("")).endswith("Give a folder to list it.]")
    assert await read("references/") == "references/forms.md"
