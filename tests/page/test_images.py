"""Images in the page's chat, with a scripted engine behind the real HTTP server."""

import io
import random
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.cluster.api.cards import SEEING
from tests.page.chromium import ended

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def card():
    return replace(SEEING, context=1 << 16)


@pytest.fixture
def tab(tab):
    expect(tab.button("Attach images")).to_be_visible()
    return tab


def noise(side, kind="PNG"):
    picture = Image.frombytes("RGB", (side, side), random.Random(side).randbytes(3 * side**2))
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def sent_images(server):
    return [(image.width, image.digest) for image in server.engine.requests.get(timeout=60).images]


def test_they_survive_a_reload_past_the_limit_of_local_storage(server, tab):
    large = noise(1400)
    assert len(large) > 5 << 20
    tab.paste(large)
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files(
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": noise(16, "JPEG")}
    )
    tab.ask("")
    first = sent_images(server)
    assert [width for width, _ in first] == [1400, 16]

    tab.page.reload()
    expect(tab.questions.get_by_role("img").first).to_have_js_property("naturalWidth", 1400)
    tab.ask("and now?")
    assert sent_images(server) == first


def test_a_bad_one_is_named_and_can_be_edited_out(server, tab):
    tab.paste(b"<svg/>", "image/svg+xml", "<b>.svg")
    expect(tab.page.get_by_text("<b>.svg is not a PNG")).to_be_visible()
    tab.paste(noise(64)[:200])
    tab.paste(noise(16))
    expect(tab.ask("my question")).to_contain_text("messages.0.content.0")

    tab.button("Edit").click()
    tab.page.get_by_role("button", name="Remove this image").first.click()
    tab.page.keyboard.press("Enter")
    expect(tab.questions).to_contain_text("my question")
    expect(ended(tab.replies)).to_contain_text("hello world")
    assert [width for width, _ in sent_images(server)] == [16]
