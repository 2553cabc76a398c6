import base64
import io
import random

import pytest
from PIL import Image

from warmloop.tools.mcp.results import to_content


def text(value):
    return {"type": "text", "text": value}


def encoded(data):
    return base64.b64encode(data).decode()


def picture(kind="PNG", size=(8, 8)):
    pixels = random.Random(0).randbytes(size[0] * size[1] * 3)
    Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def image(data, media_type="image/png"):
    return {"type": "image", "data": encoded(data), "mimeType": media_type}


def shown(*content, **fields):
    return [block.get("text") or block["source"] for block in to_content({"content": [*content], **fields}).blocks]


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (['{\n  "b": 2,\n  "a": 1\n}'], {"a": 1, "b": 2}),
        (["Found it:", '{"a": 1}'], {"a": 1}),
        (["plain"], {"result": "plain"}),
        (["42"], {"result": 42}),
        (["42"], {"content": "42"}),
        (['{"id": 1}', '{"id": 2}'], {"result": [{"id": 1}, {"id": 2}]}),
        (["a", "b"], {"content": [text("a"), text("b")]}),
    ],
)
def test_output_sent_in_two_forms_is_shown_once(texts, structured):
    assert shown(*map(text, texts), structuredContent=structured) == texts


def test_structured_content_that_says_more_is_kept():
    assert shown(text("2 rows"), structuredContent={"rows": [1, 2]}) == ["2 rows", '{"rows":[1,2]}']
    assert shown(structuredContent={"rows": []}) == ['{"rows":[]}']


def test_no_block_is_empty_and_no_result_is_without_one():
    assert shown(text(""), text("x"), text(" \n")) == ["x"]
    assert shown(text("")) == ["(no output)"]
    assert shown(isError=True) == ["The tool failed."]


def test_resources_and_audio_are_shown_or_described():
    assert shown(
        {"type": "resource", "resource": {"uri": "file:///a", "text": "hello"}},
        {
            "type": "resource",
            "resource": {"uri": "file:///b", "blob": encoded(b"x,y"), "mimeType": "text/csv"},
        },
        {"type": "resource", "resource": {"uri": "file:///c", "blob": encoded(b"PK"), "mimeType": "app/zip"}},
        {"type": "resource_link", "uri": "file:///d", "name": "d", "description": "A log"},
        {"type": "audio", "data": encoded(b"RIFF"), "mimeType": "audio/wav"},
    ) == [
        "[Resource file:///a]\nhello",
        "[Resource file:///b]\nx,y",
        "[Resource file:///c not shown: app/zip, 2 bytes]",
        "[Resource link file:///d, d, A log]",
        "[Audio not shown: audio/wav, 4 bytes]",
    ]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_image_keeps_its_bytes_and_gets_its_true_type(kind):
    source = {"type": "base64", "media_type": f"image/{kind.lower()}", "data": encoded(picture(kind))}
    resource = {"type": "resource", "resource": {"uri": "file:///p", "blob": source["data"]}}
    assert shown(image(picture(kind), "image/png"), resource) == [source, source]


@pytest.mark.parametrize("data", [picture("BMP"), picture()[:100], b""], ids=["bmp", "truncated", "empty"])
def test_an_image_that_the_api_would_refuse_is_described(data):
    assert shown(image(data)) == [f"[Image not shown: image/png, {len(data)} bytes]"]


def test_a_png_with_a_damaged_colour_profile_is_shown_without_it():
    whole = picture()
    (source,) = shown(image(whole[:33] + b"\0\0\0\1iCCPx\0\0\0\0" + whole[33:]))
    assert source["data"] == encoded(whole)


def test_a_large_image_is_shrunk_to_fit(monkeypatch):
    (wide,) = shown(image(picture(size=(9000, 9))))
    assert Image.open(io.BytesIO(base64.b64decode(wide["data"]))).size == (2000, 2)
    monkeypatch.setattr("warmloop.tools.images.MAX_IMAGE_BYTES", 20_000)
    (heavy,) = shown(image(picture(size=(100, 100))))
    assert heavy["media_type"] == "image/jpeg"
    assert len(base64.b64decode(heavy["data"])) < 20_000


def test_an_error_holds_only_text_and_a_result_at_most_twenty_images():
    content = to_content({"content": [image(picture())], "isError": True})
    assert (content.is_error, [block["type"] for block in content.blocks]) == (True, ["text"])
    assert [type(block) for block in shown(*[image(picture())] * 21)] == [dict] * 20 + [str]
