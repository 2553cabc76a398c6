import base64
import itertools
import json
import random
import threading

import anyio
import pytest
from media import block, image, opened, pdf
from PIL import Image, ImageFile

from warmloop import Content, Conversation, ConversationError
from warmloop.testing import Call, Say
from warmloop.tools import blocks, images, pixels
from warmloop.tools.blocks import BadBlockError, BlockChecker
from warmloop.tools.content import prompt_content
from warmloop.tools.mcp.results import to_content

TEXT = {"type": "text", "text": "Here"}
BAD = {
    "data must be a string": {"type": "document", "source": {"type": "base64", "media_type": "a/b", "data": None}},
    "data is not base64": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "a.png"}},
    "image.source must be an object": {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    "url must be a string": {"type": "image", "source": {"type": "url"}},
    "not plain JSON": TEXT | {"citations": [{"score": float("nan")}]},
    "text must be a string": {"type": "text", "text": 3},
    "levels deep": {"type": "tree", "root": json.loads("[" * 100 + "]" * 100)},
    "with a type": {"role": "user", "content": "Hello"},
    "'tool_reference' can't stand there": {"type": "tool_reference", "tool_name": "pay"},
    "'tool_result' can't stand there": {"type": "tool_result", "tool_use_id": "toolu_1"},
    "content is empty": {"type": "search_result", "source": "s", "title": "t", "content": [TEXT | {"text": " "}]},
    "'image' can't stand there": {"type": "search_result", "source": "s", "title": "t", "content": [image()]},
}


@pytest.fixture
def returned(api, make_agent, shop):
    """Runs a tool that returns this, and gives the result that the model got."""

    async def run(content, **options):
        api.script = [Call("computer", {"id": 1}), Say("Done")]
        await make_agent(tools=[shop.tool("computer", lambda _: content)], **options).run("Go")
        return api.requests[-1].body["messages"][-1]["content"][0]

    return run


@pytest.mark.parametrize("why", BAD)
async def test_a_bad_block_in_a_prompt_is_refused_before_anything_is_logged(make_agent, why):
    conversation = Conversation()
    with pytest.raises(ConversationError, match=f"block 1 of the prompt can't be sent: .*{why}"):
        await make_agent().run([TEXT, BAD[why]], conversation)
    assert not conversation.entries


@pytest.mark.parametrize("why", BAD)
async def test_a_bad_block_in_a_result_gives_way_to_a_note(returned, caplog, why):
    result = await returned(Content([TEXT, BAD[why]]))
    assert "is_error" not in result
    assert result["content"][0] == TEXT
    assert why in result["content"][1]["text"]
    assert why in caplog.text


async def test_an_error_holds_only_text(returned):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "The log"}}
    result = await returned(Content([document, image()], is_error=True))
    texts = ["The log", "[A block of this result is not shown: an error can hold only text.]"]
    assert [each["text"] for each in result["content"]] == texts


@pytest.mark.parametrize(
    "given",
    [
        {"type": "hologram", "depth": 3},
        {"type": "image", "source": {"type": "bucket", "key": "a"}, "detail": "high"},
        block("image", b"no image that we can read", "image/png"),
        image((2000, 10)),
        image((8, 8), "GIF", "image/gif", save_all=True, append_images=[Image.new("RGB", (8, 8), "red")]),
        image((2400, 10)) | {"transformations": {"oversized_image": "error"}},
        pdf("a"),
    ],
)
def test_what_the_endpoint_may_take_passes_unchanged(given):
    assert BlockChecker("result").check(given) == [given]


@pytest.mark.parametrize("given", [image(), pdf("a")], ids=["image", "pdf"])
def test_base64_in_lines_or_in_a_data_url_is_mended(given):
    lines = base64.encodebytes(base64.b64decode(given["source"]["data"])).decode()
    for data in (lines, f"data:a/b;base64,{given['source']['data']}"):
        assert BlockChecker("prompt").check(given | {"source": given["source"] | {"data": data}}) == [given]


async def test_a_prompts_images_are_fitted_off_the_event_loop(api, make_agent, monkeypatch):
    threads = []

    def fit_image(*arguments, **options):
        threads.append(threading.current_thread())
        return images.fit_image(*arguments, **options)

    monkeypatch.setattr(blocks, "fit_image", fit_image)
    api.script = [Say("Nice")]
    inside = {"type": "document", "source": {"type": "content", "content": [image((40, 4000))]}}
    await make_agent().run([image(kind="JPEG", label="image/png"), inside])
    photo, document = api.requests[-1].body["messages"][0]["content"]
    assert photo["source"]["media_type"] == "image/jpeg"
    assert opened(document["source"]["content"][0]).size == (20, 2000)
    assert threading.current_thread() not in threads


async def test_a_scaled_result_says_how_to_get_back_to_its_coordinates(returned):
    shot, note = (await returned(Content([image((2560, 64))])))["content"]
    assert opened(shot).size == (2000, 50)
    assert "Multiply its coordinates by 1.28" in note["text"]


async def test_the_computer_tools_screenshots_keep_their_pixels(returned):
    computer = {"type": "computer_20251124", "name": "computer", "display_width_px": 2560, "display_height_px": 64}
    result = await returned(Content([image((2560, 64))]), api_tools=[computer], betas=["computer-use-2025-11-24"])
    assert [opened(each).size for each in result["content"]] == [(2560, 64)]


def fitted(given):
    return opened(BlockChecker("prompt").check(given)[0])


@pytest.mark.parametrize(("size", "upright"), [((40, 20), (20, 40)), ((4000, 100), (50, 2000))])
def test_a_photo_is_turned_upright(size, upright):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = fitted(image(size, "JPEG", exif=exif))
    assert (photo.size, photo.format, dict(photo.getexif())) == (upright, "JPEG", {})


def test_a_large_animation_becomes_its_first_frame():
    frames = {"save_all": True, "append_images": [Image.new("RGB", (2400, 12), "red")]}
    assert fitted(image((2400, 12), "GIF", **frames)).getpixel((5, 5)) == (0, 128, 128)


def test_sixteen_bit_grey_keeps_its_shades():
    assert fitted(image(Image.new("I;16", (2400, 12), 32_768))).getpixel((5, 5)) == (128, 128, 128)


def test_what_was_transparent_is_white_in_a_jpeg(monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 20_000)
    picture = Image.frombytes("RGBA", (100, 100), random.Random(0).randbytes(40_000))
    picture.paste((0, 0, 0, 0), (0, 0, 32, 32))
    photo = fitted(image(picture))
    assert (photo.format, photo.getpixel((5, 5))) == ("JPEG", (255, 255, 255))


def test_an_image_with_too_many_pixels_is_refused_undecoded(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_IMAGE_PIXELS", 10_000)
    with pytest.raises(BadBlockError, match="too many pixels"):
        fitted(image((2400, 12)))


async def test_the_work_for_one_prompt_is_bounded(make_agent, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 50_000)
    with pytest.raises(ConversationError, match=r"block 1 of the prompt .* too many pixels"):
        await make_agent().run([image((2400, 12))] * 5)


def flat_webp(size):
    return image(size, "WEBP", "image/webp", lossless=True, method=0)


def claiming(side, **options):
    """A small JPEG whose header says that it is large."""
    data = base64.b64decode(image((16, 16), "JPEG", **options)["source"]["data"])
    return block("image", data.replace(b"\x08\0\x10\0\x10", b"\x08" + side.to_bytes(2) * 2, 1), "image/jpeg")


@pytest.fixture
def decodings(monkeypatch):
    seen, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: (self.tile and seen.append(self.size)) or load(self))
    return seen


def test_blank_screenshots_are_taken_however_well_they_compress():
    assert fitted(flat_webp((3840, 2160))).size == (2000, 1125)
    budget = pixels.PixelBudget()
    for _ in range(50):
        budget.spend(3840 * 2160, 9_000)
    with pytest.raises(pixels.ImageTooLargeError, match="for their bytes"):
        pixels.PixelBudget().spend(8000 * 8000, 9_000)


def test_a_few_bytes_that_stand_for_many_pixels_are_refused_undecoded(decodings):
    with pytest.raises(BadBlockError, match="too many pixels for their bytes"):
        fitted(claiming(7_900, progressive=True))
    assert not decodings


def test_images_that_turn_out_broken_count_too(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 50_000)
    broken = block("image", base64.b64decode(image((2400, 12))["source"]["data"])[:-40], "image/png")
    checker = BlockChecker("prompt")
    checker.check(broken)
    with pytest.raises(BadBlockError, match="too many pixels"):
        checker.check(broken)


def test_a_servers_images_share_one_budget(monkeypatch):
    monkeypatch.setattr(pixels, "FREE_PIXELS", 500_000)
    item = {"type": "image", "data": flat_webp((500, 500))["source"]["data"], "mimeType": "image/webp"}
    assert [each["type"] for each in to_content({"content": [item] * 3}).blocks] == ["image", "text", "text"]


async def test_large_images_wait_their_turn_and_small_ones_pass_them(monkeypatch):
    large, waiting, done = claiming(5_000, progressive=True), threading.Semaphore(0), []

    def slot(count):
        waiting.release()
        return pixels.decoding_slot(count)

    async def check(given):
        done.append(await prompt_content([given]))

    monkeypatch.setattr(images, "decoding_slot", slot)
    monkeypatch.setattr(images, "_redraw", lambda picture, *_: images.FittedImage({"width": picture.width}))
    async with anyio.create_task_group() as tasks:
        with pixels.decoding_slot(pixels.MAX_IMAGE_PIXELS):
            for _ in range(6):
                tasks.start_soon(check, large)
                assert await anyio.to_thread.run_sync(waiting.acquire, True, 60)
            await check(image((2400, 12)))
            assert [each["source"]["width"] for (each,) in done] == [2400]
    assert len(done) == 7


async def test_endless_blocks_end_with_a_note(returned, monkeypatch):
    monkeypatch.setattr("warmloop.tools.content.MAX_ITEMS", 2)
    *kept, note = (await returned(Content(itertools.repeat(TEXT))))["content"]
    assert kept == [TEXT, TEXT]
    assert "after the first 2" in note["text"]
