import base64
import io

import pytest
from emulator_bodies import assistant, body, call, result, user
from emulator_client import hello, post, refusal
from PIL import Image

from warmloop.testing import Emulator, Fail, Fault

PLACEHOLDER = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def image(width=8, height=8, media_type="image/png"):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def linked(kind):
    return {"type": kind, "source": {"type": "url", "url": "https://example.com/a"}}


def twice(block, *others):
    """A request with a block in a prompt, and again in a result."""
    return body(user("Look", block, *others), assistant(call()), user(result(content=[block])))


PATHS = ["messages.0.content.1", "messages.2.content.0.content.0"]


async def input_tokens(request):
    with Emulator(hello) as api:
        return (await post(api.client(), request))["usage"]["input_tokens"]


async def test_the_pixel_limit_falls_with_the_21st_image_and_every_offender_is_named():
    assert await input_tokens(twice(image(2001, 8), *[image()] * 18))
    assert await input_tokens(twice(image(2000, 8), *[image()] * 19))
    _, response = await refusal(twice(image(2001, 8), *[image()] * 19))
    details = {"error_code": "image_dimensions_too_large", "max_side_length_pixels": 2000, "paths": PATHS}
    assert response.json()["error"]["details"] == details


@pytest.mark.parametrize(
    ("request_body", "words"),
    [
        (body(user(image(8, 8001))), "8000 pixels"),
        (body(user(*[PLACEHOLDER] * 101), model="claude-haiku-4-5"), "101 images > 100"),
        (body(user(*[PLACEHOLDER] * 601)), "601 images > 600"),
        (body(user(image(media_type="image/jpeg"))), "does not match the provided media type"),
        (body(user(image(media_type="image/tiff"))), "media_type: Input should be"),
        (body(user(PLACEHOLDER | {"source": PLACEHOLDER["source"] | {"data": "A" * 11_000_000}})), "exceeds 10 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_images_past_a_limit_are_rejected(request_body, words):
    api, response = await refusal(request_body)
    assert response.status_code == 400
    assert words in api.requests[0].error


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        ("claude-sonnet-5-6", (960, 540), 700),
        ("claude-sonnet-5-6", (3000, 3000), 4784),
        ("claude-sonnet-4-6", (3000, 3000), 1568),
    ],
)
async def test_an_image_costs_a_token_for_each_patch_up_to_the_models_limit(model, size, tokens):
    assert await input_tokens(body(user(image(*size)), model=model)) == tokens + 3


@pytest.mark.parametrize(
    ("fault", "block", "code"),
    [
        (Fault.DEAD_URLS, linked("image"), "media_download_failed"),
        (Fault.DEAD_URLS, linked("document"), "media_download_failed"),
        (Fault.REJECT_CORRUPT_IMAGES, PLACEHOLDER, "media_processing_failed"),
    ],
)
async def test_media_faults_name_only_the_offending_blocks(fault, block, code):
    assert await input_tokens(twice(block, image()))
    api, response = await refusal(twice(block, image()), faults=[fault])
    assert response.json()["error"]["details"] == {"error_code": code, "paths": PATHS}
    api.assert_healthy()


def test_a_scripted_failure_can_name_paths():
    assert Fail(400, code="x", paths=PATHS).as_error().body()["error"]["details"] == {"error_code": "x", "paths": PATHS}
