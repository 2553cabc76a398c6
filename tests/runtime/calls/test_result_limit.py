import json
import re

import pytest
from media import image, opened, pdf

from warmloop import Content
from warmloop.testing import Call, Say

WORDS = " ".join(f"word{number}" for number in range(600))
TEXT = {"type": "text", "text": WORDS}


@pytest.fixture
def pages_of(api, make_agent, shop):
    """Runs a tool that returns these blocks, for a model that reads on to the end. Gives the blocks of each page."""

    def model(turn):
        if not turn.results:
            return Call("fetch", {"id": 1})
        more = re.search(r'id "(\w+)" and either offset (\d+)', turn.results[0].text)
        return Call("read_result", {"id": more[1], "offset": int(more[2])}) if more else Say("Done")

    async def run(blocks, limit):
        api.script = model
        agent = make_agent(tools=[shop.tool("fetch", lambda _: Content(blocks))], max_result_tokens=limit)
        assert (await agent.run("Go")).status == "completed"
        sent = [block for message in api.requests[-1].body["messages"] for block in message["content"]]
        return [block["content"] for block in sent if block["type"] == "tool_result"]

    return run


def text_of(pages):
    return "".join(page[0]["text"].rpartition("\n[")[0] for page in pages)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]},
        {"type": "document", "source": {"type": "content", "content": [TEXT]}},
        {"type": "document", "source": {"type": "content", "content": WORDS}},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a"}, "context": WORDS},
        {"type": "transcript", "words": WORDS},
    ],
)
async def test_text_in_any_block_is_bounded_and_can_be_read_to_its_end(pages_of, block):
    pages = await pages_of([block], 500)
    assert all(len(json.dumps(page)) < 500 * 2.5 for page in pages)
    assert WORDS in text_of(pages)


async def test_many_images_come_a_few_to_a_page(pages_of):
    widths = list(range(600, 610))  # each is about 400 tokens
    pages = await pages_of([image((width, 500)) for width in widths], 1_500)
    assert [len(page) - 1 for page in pages] == [3, 3, 3, 1]
    assert [opened(block).width for page in pages for block in page[1:]] == widths


@pytest.mark.parametrize("limit", [300, 1_500])
async def test_a_screenshot_comes_first_and_once_however_long_the_text(pages_of, limit):
    pages = await pages_of([TEXT, image((600, 500))], limit)
    assert [len(page) for page in pages] == [2] + [1] * (len(pages) - 1)
    assert WORDS in text_of(pages)


async def test_small_images_are_not_charged_as_large_ones(pages_of):
    icons = [image()] * 20
    assert [len(page) for page in await pages_of(icons, 500)] == [len(icons)]


async def test_a_pdf_is_measured_in_pages_and_a_long_one_is_read_as_text(pages_of, caplog):
    [[short]] = await pages_of([pdf("One", "Two")], 5_000)
    assert short["type"] == "document"

    [[long]] = await pages_of([pdf("One", "Two", "Three")], 5_000)
    assert "[Page 2]\nTwo\n[Page 3]\nThree" in long["text"]
    assert "gets only its text" in caplog.text


@pytest.mark.parametrize("media", [pdf("One"), pdf("One", "Two"), image()], ids=["pdf", "long pdf", "image"])
async def test_what_a_block_says_about_its_media_counts_and_is_read_by_pages(pages_of, media):
    pages = await pages_of([media | {"context": WORDS * 4}], 2_500)
    assert max(len(json.dumps(page)) for page in pages) < len(WORDS * 2)
    assert WORDS * 4 in text_of(pages)
    assert any(block.get("source") == media["source"] for block in pages[0]) != ("[Page 2]" in text_of(pages))
