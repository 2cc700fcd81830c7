"""From each API's pictures to the engine's request."""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import openai
import pytest

from moeray.cluster.api.http import bodies
from moeray.cluster.api.images import decoding, store
from moeray.workers.engine.messages import Image
from moeray.workers.vision import tiles
from tests.cluster.api.cards import PAD, SEEING, qwen_call
from tests.cluster.api.images.files import noise, part, png, saved, url
from tests.cluster.api.test_bad_requests import CHAT, MESSAGES, RESPONSES, refusal
from tests.cluster.api.test_content import HI, NOTE, prompt_for
from tests.cluster.scripted import ScriptedServer, eventually
from tests.e2e.server import moeray, one_message

WIDE, TALL = noise(16, 8), noise(8, 24)
TWO, THREE = f"({PAD * 2})", f"({PAD * 3})"


@pytest.fixture
def seer(scripted_server):
    return scripted_server(SEEING)


@pytest.fixture
def decodes(monkeypatch):
    calls, real = [], decoding.decoded
    monkeypatch.setattr(decoding, "decoded", lambda url: calls.append(url) or real(url))
    return calls


def text(words):
    return {"type": "text", "text": words}


def asking(*files, **fields):
    return {"messages": [{"role": "user", "content": [part(CHAT, f) for f in files]}]} | fields


def received(server, *pictures):
    """The next request's prompt. Its images are these, and lie on its placeholders."""
    request, pad = server.engine.requests.get(timeout=30), server.tokenizer.token_to_id(PAD)
    wanted = [Image(0, p.height // 8, p.width // 8, *p.size, p.tobytes()) for p in pictures]
    assert [image.digest for image in request.images] == [image.digest for image in wanted]
    covered = [at for image in request.images for at in range(image.start, image.stop)]
    assert covered == [at for at, token in enumerate(request.prompt) if token == pad]
    return server.tokenizer.decode(request.prompt, skip_special_tokens=False)


@pytest.mark.parametrize("stream", [False, True])
def test_pictures_in_a_question_and_in_a_result(seer, api, stream):
    wide, tall = (part(api.path, saved(picture)) for picture in (WIDE, TALL))
    client = api(seer, stream, question=[text("a"), text("b"), wide, text(f"{PAD} é"), tall, wide])
    seer.engine.say(qwen_call("weather", "{}"))
    [id] = client.ask().ids
    question = f"user\na\nb{TWO}{PAD} é{THREE}{TWO}<|eos|>"
    assert question in received(seer, WIDE, TALL, WIDE)
    client.answer({id: [text("see"), tall]})
    client.ask()
    prompt = received(seer, WIDE, TALL, WIDE, TALL)
    assert question in prompt and f"tool\nsee{THREE}<|eos|>" in prompt


def test_results_that_change_places_take_their_pictures_along(seer, api):
    seer.engine.say(qwen_call("weather", "{}") * 2)
    first, second = (client := api(seer)).ask().ids
    received(seer)
    for id, picture in (second, TALL), (first, WIDE), (second, TALL):
        client.answer({id: [part(api.path, saved(picture))]})
    client.ask()
    received(seer, WIDE, TALL)


DATA = url(saved(WIDE)).partition(",")[2]
SCREENSHOT = {"type": "computer_screenshot", "image_url": url(saved(WIDE))}
DOCUMENT = {"type": "content", "content": [part(MESSAGES, saved(WIDE))]}


@pytest.mark.parametrize(
    ("path", "item"),
    [
        (CHAT, {"role": "user", "content": [{"type": "image_url", "image_url": url(saved(WIDE))}]}),
        (CHAT, {"role": "tool", "content": {"type": "image", "data": DATA, "mimeType": "a"}}),
        (RESPONSES, {"type": "computer_call_output", "call_id": "a", "output": SCREENSHOT}),
        (MESSAGES, {"role": "user", "content": [{"type": "document", "source": DOCUMENT}]}),
    ],
)
def test_other_places_for_a_picture(seer, path, item):
    seer.http.post(path, json={"input" if path == RESPONSES else "messages": [item]})
    assert TWO in received(seer, WIDE)


def test_only_users_and_tools_show_pictures(seer):
    image = part(MESSAGES, saved(WIDE))
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"content": [image]}}
    history = [HI, {"role": "assistant", "content": [image, use]}, HI]
    prompt = prompt_for(seer, MESSAGES, history, system=[image])
    assert prompt.count(NOTE) == 2 and DATA in prompt and PAD not in prompt


def test_no_text_becomes_a_picture(seer):
    body = seer.http.build_request("POST", CHAT, json=asking(saved(WIDE))).content
    body = body.replace(b'"content":[', rb'"content":[{"type":"text","text":"\ud800"},')
    assert seer.http.post(CHAT, content=body).status_code == 200
    assert f"\ufffd{TWO}" in received(seer, WIDE)


def test_placeholders_in_a_raw_prompt_bring_no_image(seer):
    seer.client.completions.create(model=seer.name, prompt=PAD * 3)
    assert not seer.engine.requests.get().images


def test_users_turns_are_joined_for_a_template_that_wants_them_to_alternate():
    check = (
        "{% if messages[1:] and messages[1].role == 'user' %}{{ raise_exception('') }}{% endif %}"
    )
    with ScriptedServer(
        replace(SEEING, chat_template=check + SEEING.vocabulary.chat_template)
    ) as s:
        s.http.post(
            CHAT, json={"messages": [HI | {"content": PAD}, *asking(saved(WIDE))["messages"]]}
        )
        assert f"user\n{PAD}\n\n{TWO}<|eos|>" in received(s, WIDE)


def test_a_template_that_takes_only_text_from_tools_shows_their_pictures_too():
    source = SEEING.vocabulary.chat_template.replace("is string", "is string or m.role == 'tool'")
    with ScriptedServer(replace(SEEING, chat_template=source)) as server:
        result = {"role": "tool", "content": [text(PAD), part(CHAT, saved(WIDE))]}
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
        server.http.post(CHAT, json={"messages": [HI, call, result]})
        assert f"tool\n{PAD}{TWO}<|eos|>" in received(server, WIDE)


def test_a_picture_that_the_template_drops_is_refused():
    template = SEEING.vocabulary.chat_template.replace("in messages", "in messages[-1:]")
    with ScriptedServer(replace(SEEING, chat_template=template)) as server:
        history = [*asking(saved(WIDE))["messages"], {"role": "assistant", "content": "a"}, HI]
        assert "shows 0 of these 1" in refusal(server.http.post(CHAT, json={"messages": history}))


def test_tokens_are_counted_without_decoding(seer, decodes):
    data = saved(noise(80, 40))
    history = [{"role": "user", "content": [part(MESSAGES, data)]}]
    count = seer.anthropic.messages.count_tokens(model=seer.name, messages=history).input_tokens
    tokens = seer.http.post("/tokenize", json=asking(data)).json()["tokens"]
    huge = seer.http.post("/tokenize", json=asking(png(800, 800))).json()["count"]
    assert not decodes and huge == count - 50 + 10_000
    seer.http.post(CHAT, json=asking(data))
    assert tokens == seer.engine.requests.get().prompt and count == len(tokens)


def test_the_listing_says_what_the_model_takes(seer, scripted):
    assert seer.client.models.list().data[0].input_modalities == ["text", "image"]
    assert scripted.client.models.list().data[0].input_modalities == ["text"]


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (saved(WIDE)[:-40], "PNG image is damaged"),
        (saved(noise(64, 64), "JPEG")[:-400], "JPEG image is damaged"),
        (b"<svg/>" * 50, "not a PNG, JPEG, WebP or GIF"),
        (png(9000, 9000), "9000 x 9000, over the limit"),
        (png(9000, 2), "9000 x 2"),
        (saved(WIDE) + bytes(20 << 20), "over the limit of 20 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_picture_is_named(seer, api, data, why, caplog):
    caplog.set_level(logging.DEBUG, "moeray")
    client = api(seer, question=[part(api.path, saved(WIDE)), part(api.path, data)])
    client.history = [HI, {"role": "assistant", "content": "a"}, *client.history]
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        client.ask()
    assert ".2.content.1: " in str(caught.value) and why in str(caught.value)
    known_by = "Could not process image" if api.path == MESSAGES else "invalid_image"
    assert known_by in caught.value.response.text
    eventually(lambda: why in caplog.text)
    assert url(data)[22:50] not in caplog.text + str(caught.value)


def test_nothing_is_fetched_or_read(seer, scripted, tmp_path, caplog):
    caplog.set_level(logging.INFO, "moeray")
    (path := tmp_path / "a.png").write_bytes(saved(WIDE))
    places = f"{scripted.url}/picture.png", str(path), path.as_uri()
    for image in (
        *({"type": "image_url", "image_url": {"url": place}} for place in places),
        {"type": "image", "source": {"type": "url", "url": places[0]}},
        {"type": "input_image", "file_id": "file-1"},
    ):
        response = seer.http.post(CHAT, json={"messages": [{"role": "user", "content": [image]}]})
        assert "fetches no URL" in refusal(response)
        assert response.json()["error"]["param"] == "messages.0.content.0.type"
    assert "POST" in caplog.text and "picture.png" not in caplog.text


def test_a_link_in_a_result_or_an_old_question_does_not_end_a_session(seer):
    link = {"type": "image", "source": {"type": "url", "url": f"{seer.url}/picture.png"}}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [link]}
    history = [
        HI | {"content": [link]},
        {"role": "assistant", "content": [use]},
        HI | {"content": [result]},
    ]
    assert prompt_for(seer, MESSAGES, history).count(NOTE) == 2


def test_too_many_pictures(seer):
    response = seer.http.post(CHAT, json=asking(*[saved(noise(8, 8))] * 1025))
    assert "messages.0.content.1024: A request may hold 1,024 images" in refusal(response)


def test_a_prompt_that_cannot_fit_is_refused_from_the_headers(seer, decodes):
    for path, count in (CHAT, 2), ("/tokenize", 1000):
        response = seer.http.post(path, json=asking(*[png(400, 400)] * count))
        assert response.json()["error"]["code"] == "context_length_exceeded" and not decodes


def test_a_follow_up_decodes_only_what_is_new(seer, decodes):
    files = [saved(noise(seed=seed)) for seed in range(100, 104)]
    for count in range(1, 5):
        seer.http.post(CHAT, json=asking(*files[:count], files[0], n=2)).raise_for_status()
    assert decodes == list(map(url, files))
    seer.http.post(CHAT, json=asking(files[0], cache_salt="another")).raise_for_status()
    assert len(decodes) == 5


def test_pixels_have_a_fixed_room(monkeypatch, decodes):
    monkeypatch.setattr(tiles, "PIXEL_BYTES", 0)  # which leaves that of one context, for two
    a, b, c = (saved(noise(320, 320, seed)) for seed in range(3))
    with ScriptedServer(SEEING) as server:
        for data in a, b, a, c, a, b:
            server.http.post(CHAT, json=asking(data)).raise_for_status()
        assert decodes == list(map(url, [a, b, c, b]))
        server.engine.say("hello", ends=False)
        with server.http.stream("POST", CHAT, json=asking(a, b, stream=True)):
            assert server.http.post(CHAT, json=asking(c)).status_code == 429
            assert server.http.post(CHAT, json=asking(a, max_tokens=1)).status_code == 200
        eventually(lambda: server.http.post(CHAT, json=asking(c, max_tokens=1)).is_success)


def test_one_picture_is_decoded_at_a_time_and_nobody_else_waits(seer, monkeypatch):
    entered, go, real = [], threading.Event(), decoding.decoded
    monkeypatch.setattr(decoding, "decoded", lambda u: (entered.append(0), go.wait(), real(u))[2])
    slow = [asking(saved(noise(200, 200, seed))) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        responses = pool.map(lambda body: seer.http.post(CHAT, json=body), slow)
        try:
            eventually(lambda: entered)
            long = {"messages": [HI], "user": "a" * 500_000}  # which has to take turns
            assert seer.http.post(CHAT, json=long).status_code == 200
            assert "over the limit" in refusal(seer.http.post(CHAT, json=asking(png(9000, 9000))))
            assert len(entered) == 1
        finally:
            go.set()
        assert [response.status_code for response in responses] == [200] * 3


def test_few_requests_may_wait_for_the_decoder(seer, monkeypatch):
    known = asking(saved(noise(seed=200)))
    seer.http.post(CHAT, json=known).raise_for_status()
    entered, go, real = [], threading.Event(), decoding.decoded
    monkeypatch.setattr(decoding, "decoded", lambda u: (entered.append(0), go.wait(), real(u))[2])
    monkeypatch.setattr(store, "_waiting", threading.Semaphore(1))
    first, second = (asking(saved(noise(seed=seed))) for seed in (201, 202))
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(seer.http.post, CHAT, json=first)
        try:
            eventually(lambda: entered)
            assert seer.http.post(CHAT, json=second).status_code == 429
            assert seer.http.post(CHAT, json=known).status_code == 200
        finally:
            go.set()
    assert response.result().is_success and seer.http.post(CHAT, json=second).is_success


def test_the_body_has_room_for_pictures_and_not_for_text(monkeypatch):
    monkeypatch.setattr(bodies, "MEDIA_BYTES", 1 << 20)
    monkeypatch.setattr(bodies, "IMAGE_BYTES", (8 << 20, 8 << 20))
    large = saved(WIDE) + bytes(3 << 20)
    with ScriptedServer(SEEING) as server:
        assert server.http.post(CHAT, json=asking(large, large)).status_code == 200
        assert "its images" in refusal(server.http.post(CHAT, json=asking(*[large] * 3)))
        for padding in "a " * (1 << 20), url(large):
            response = server.http.post(CHAT, json=asking(large, user=padding))
            assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_changed_picture_loses_tokens_and_another_conversation_does_not(seer):
    def lost(*seeds):
        history = [m for s in seeds for m in asking(saved(noise(160, 80, s)))["messages"]]
        seer.http.post(CHAT, json={"messages": history}).raise_for_status()
        lines = seer.http.get("/metrics").text.splitlines()
        return next(float(x.split()[-1]) for x in lines if x.startswith("moeray_prefix_lost"))

    assert lost(1, 2) == lost(3, 2) == lost(1, 2, 4) < lost(1, 5, 4)


def test_moeray_chat_sends_its_images_with_the_first_message(seer, tmp_path):
    WIDE.save(wide := tmp_path / "a.png")
    TALL.save(tall := tmp_path / "b", "WEBP", lossless=True)
    done = moeray("chat", "--url", seer.url, "--image", wide, "--image", tall, input="one\ntwo\n")
    assert done.stdout == "hello world\n" * 2
    assert f"user\n{TWO}{THREE}one<|eos|>" in received(seer, WIDE, TALL)
    assert "user\ntwo<|eos|>" in received(seer, WIDE, TALL)
    for path, why in (tmp_path / "c", "c cannot be read"), ("/dev/zero", "larger than 20 MiB"):
        assert why in one_message("chat", "hi", "--url", seer.url, "--image", path)


def test_moeray_chat_does_not_go_on_without_a_refused_image(seer, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(WIDE)[:-40])
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(b"one\ntwo\n\4")
        done = moeray("chat", "--url", seer.url, "--image", path, stdin=stdin)
    assert done.returncode == 1 and "damaged" in done.stderr and seer.engine.requests.empty()


def test_pillow_is_not_imported_for_text():
    code = (
        "import sys, moeray.cluster.planning.config\n"
        "from tests.cluster.api.cards import SEEING\n"
        "from tests.cluster.scripted import ScriptedServer\n"
        "with ScriptedServer(SEEING) as server:\n"
        f"    server.http.post({CHAT!r}, json={{'messages': [{HI}]}}).raise_for_status()\n"
        "sys.exit('PIL' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
