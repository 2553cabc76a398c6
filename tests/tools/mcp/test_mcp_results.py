import base64
import io
import json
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
    wide, note = shown(image(picture(size=(9000, 9))))
    assert "by 4.5" in note
    assert Image.open(io.BytesIO(base64.b64decode(wide["data"]))).size == (2000, 2)
    monkeypatch.setattr("warmloop.tools.images.MAX_IMAGE_BYTES", 20_000)
    heavy, *_ = shown(image(picture(size=(100, 100))))
    assert heavy["media_type"] == "image/jpeg"
    assert len(base64.b64decode(heavy["data"])) < 20_000


def test_an_error_holds_only_text_and_a_result_at_most_twenty_images():
    content = to_content({"content": [image(picture())], "isError": True})
    assert (content.is_error, [block["type"] for block in content.blocks]) == (True, ["text"])
    assert [type(block) for block in shown(*[image(picture())] * 21)] == [dict] * 20 + [str]


PDF = b"%PDF-1.4\n1 0 obj <</Type /Page>> endobj\n%%EOF"


def test_a_copy_of_the_blocks_with_nulls_is_shown_once():
    content = [text("Rendered."), image(picture())]
    copy = {"result": [block | {"annotations": None} for block in content]}
    assert shown(*content, structuredContent=copy) == shown(*content)


def test_long_values_in_structured_content_are_neither_repeated_nor_shown_as_base64():
    photo, report = picture(size=(50, 50)), "word " * 100
    structured = {"report": report, "photo": f"data:image/png;base64,{encoded(photo)}", "width": 50}
    *_, rest = shown(text(report), image(photo), structuredContent=structured)
    assert rest == '{"report":"[as above]","photo":"[as above]","width":50}'

    noise = random.Random(0).randbytes(6000)
    said, source, note = shown(structuredContent={"photo": encoded(photo), "zip": encoded(noise)})
    assert said == '{"photo":"[Resource #1, below]","zip":"[Resource #2, below]"}'
    assert (source["data"], note) == (encoded(photo), "[Resource #2 not shown: unknown type, 6,000 bytes]")
    assert shown({"type": "video", "data": encoded(noise)}) == ['{"type":"video","data":"[binary data not shown]"}']


@pytest.mark.parametrize("value", ["ACGT" * 2000, "0a1f" * 2000, "Ab1\nCde2\n" * 1000, "Ab1c" * 200])
def test_text_that_only_resembles_binary_data_is_kept(value):
    assert json.loads(shown(structuredContent={"value": value})[0]) == {"value": value}


def test_a_pdf_is_a_document_unless_the_api_would_refuse_it():
    def resource(data):
        return {"type": "resource", "resource": {"uri": "a.pdf", "blob": encoded(data)}}

    assert shown(resource(PDF)) == [{"type": "base64", "media_type": "application/pdf", "data": encoded(PDF)}]
    assert all("not shown" in said for said in shown(resource(PDF[:20]), resource(PDF + b"/Encrypt")))


def test_structured_content_that_is_nested_too_deeply_fails_no_call():
    deep = []
    for _ in range(2000):
        deep = [deep]
    assert shown(text("made"), structuredContent=deep)[0] == "made"
