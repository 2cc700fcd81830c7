"""A trained vision model, through every role."""

import contextlib
import io
import re
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from moeray.workers.checkpoints.hub import resolve
from tests.cluster.api.clients import CLIENTS, Chat
from tests.cluster.api.images.files import part, saved
from tests.cluster.scripted import anthropic_client
from tests.e2e.server import KEY, NAME, Server, moeray
from tests.support.models import SMOLVLM

pytestmark = pytest.mark.slow

QUESTION = "What word is written here?"
FLAGS = "--image-max-tokens", 64, "--temperature", 0, "--max-tokens", 12  # one tile, of 17


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(SMOLVLM, tmp_path_factory.mktemp("smolvlm"), *FLAGS) as server:
        server.name, server.anthropic = NAME, anthropic_client(server.url, KEY)
        yield server.ready()


def sign(word):
    picture = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(picture).text((200, 150), word, "black", anchor="mm", font_size=80)
    return picture


def asking(server, api, data):
    question = [part(api.path, data), {"type": "text", "text": QUESTION}]
    return api(server, tools=False, question=question)


@pytest.mark.parametrize(
    ("api", "word", "kind"),
    list(zip(CLIENTS, ["GARDEN", "RIVER", "TIGER"], ["PNG", "JPEG", "WEBP"], strict=True)),
)
def test_it_reads_a_word_through_each_api(server, api, word, kind):
    assert word in asking(server, api, saved(sign(word), kind)).ask(12).text.upper()


def test_and_from_llama_cpps_files(llama_cpp, tmp_path):
    folder, flags = resolve(SMOLVLM), ("--outtype", "q8_0")
    model = llama_cpp.convert(folder, tmp_path / "SmolVLM-256M-Instruct-Q8_0.gguf", *flags)
    llama_cpp.convert(
        folder, tmp_path / "mmproj-SmolVLM-256M-Instruct-Q8_0.gguf", "--mmproj", *flags
    )
    (home := tmp_path / "home").mkdir()
    with Server(model, home, *FLAGS) as server:
        server.name = NAME
        assert "CANDLE" in asking(server.ready(), Chat, saved(sign("CANDLE"))).ask(12).text.upper()


def test_and_through_moeray_chat(server, tmp_path):
    sign("LEMON").save(path := tmp_path / "sign.gif")
    done = moeray("chat", "--url", server.url, "--api-key", KEY, "--image", path, QUESTION)
    assert "LEMON" in done.stdout.upper()


def test_the_manuals_examples(server, tmp_path):
    [code] = re.findall(r"(?s)```python\n(.*?)```", Path("docs/images.md").read_text())
    for old, new in ("http://127.0.0.1:8000", server.url), ('"local"', '"test"'), ("none", KEY):
        code = code.replace(old, new)
    sign("STOP").save(tmp_path / "sign.png")
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    assert printed.getvalue().upper().count("STOP") == 3


def test_a_named_prefix_holds_its_picture(server):
    client = asking(server, Chat, saved(sign("OCEAN")))
    named = server.http.post("/cache/warm?name=a", json={"messages": client.history}, timeout=300)
    assert named.json()["stored_tokens"] == 64
    encoded, reply = server.metric("encoded_images_total"), client.ask(12)
    assert "OCEAN" in reply.text.upper() and reply.usage[1] == 64
    assert server.metric("encoded_images_total") == encoded
