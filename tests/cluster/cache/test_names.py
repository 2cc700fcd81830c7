"""Named prefixes, through `moeray cache` and /cache."""

import json
import random
import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.catalog import Catalog
from moeray.cluster.cache.store import DiskStore
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from tests.cluster.cache.served import CachingServer
from tests.cluster.scripted import eventually
from tests.support.oracle import random_tokens
from tests.support.running import load, make_threads
from tests.workers.engine.fakes import FakeModel

DOCUMENT = random_tokens(200, 256)
TEXT = "Voilà: a first line,\nand a second.\n" * 8
SAMPLES = Path(__file__).parent


@pytest.fixture(scope="module")
def model(models):
    return load(open_checkpoint(models.folder("granite"))[0], make_threads())


@pytest.fixture
def serve(model, tmp_path):
    return lambda folder="cache", **options: CachingServer(model, tmp_path / folder, **options)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    with CachingServer(model, tmp_path_factory.mktemp("source")) as server:
        server.warm("doc", DOCUMENT, cache_salt="tenant")
        return SimpleNamespace(
            data=server.http.get("/cache/export", params={"name": "doc"}).content,
            block_bytes=server.form.block_bytes,
            answer=server.ask([*DOCUMENT, 5], cache_salt="tenant"),
        )


@pytest.mark.parametrize("name", ["doc", "../../a b/é?#%2F&", "--help"])
def test_a_prefix_is_warmed_listed_exported_removed_and_imported(serve, tmp_path, name):
    (text := tmp_path / "a text.txt").write_text(TEXT)
    with serve() as server:

        def cache(verb, *args):
            return server.cache(verb, "--", *args)

        assert "No prefix has a name" in cache("ls")
        assert name in cache("warm", name, text)
        prefix = server.prefixes()[name]
        assert prefix["stored_tokens"] == prefix["tokens"] >= 128 and name in cache("ls")
        cache("export", name, file := tmp_path / "prefix")
        assert file.stat().st_mode & 0o077 == 0
        assert "Removed" in cache("rm", name)
        assert (server.prefixes(), server.store.stats().blocks) == ({}, 0)
        cache("import", file)
        assert server.prefixes() == {name: prefix}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a text.txt", "cache", "prefix"]


@pytest.mark.parametrize("role", ["user", "system", "prompt", "request"])
def test_a_warmed_file_serves_its_requests_after_a_restart(serve, tmp_path, role):
    turns = [{"role": "system" if role == "system" else "user", "content": TEXT}]
    body = {"prompt": TEXT} if role == "prompt" else {"messages": turns}
    text = json.dumps(body) if role == "request" else TEXT
    (file := tmp_path / "text").write_text(text, encoding="utf-8-sig")
    with serve() as server:
        server.cache("warm", "doc", file, "--as", role)
    with serve() as server:
        route = "/v1/completions" if role == "prompt" else "/v1/chat/completions"
        usage = server.http.post(route, json=body | {"max_tokens": 1}).json()["usage"]
    assert (
        usage["prompt_tokens_details"]["cached_tokens"] == (usage["prompt_tokens"] - 1) // 64 * 64
    )


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("messages", {"system": TEXT, "messages": [{"role": "user", "content": "a"}]}),
        ("responses", {"instructions": TEXT, "input": "a", "max_output_tokens": 1}),
    ],
)
def test_the_other_apis_bodies_are_warmed_as_they_are_served(serve, route, body):
    with serve() as server:
        body = body | {"max_tokens": 1}
        warmed = server.http.post("/cache/warm?name=a", json=body).json()["tokens"]
        server.http.post(f"/v1/{route}", json=body).raise_for_status()
        assert 64 <= server.engine.stats().cached_tokens >= warmed - 64


def test_an_import_gives_the_answers_of_its_source_to_its_tenant_alone(serve, exported):
    with serve() as server:
        assert server.http.put("/cache/import", content=exported.data).json()["tokens"] == 192
        assert server.ask([*DOCUMENT, 5], cache_salt="tenant") == exported.answer
        assert (exported.answer[1], server.ask([*DOCUMENT, 5])[1]) == (192, 0)


def test_a_pin_outlasts_traffic_and_a_smaller_size_until_it_is_lifted(serve, exported):
    def crowd(server):
        for _ in range(4):
            server.ask(random_tokens(200, 256, seed=next(seeds)))
        return server.prefixes()["doc"]["stored_tokens"]

    seeds = iter(range(1, 99))
    with serve(size=5 * exported.block_bytes) as server:
        server.warm("doc", DOCUMENT)
        assert "yes" in server.cache("pin", "doc")
        assert crowd(server) == 192
        assert server.store.stats().bytes <= 5 * exported.block_bytes
        assert "Unpin some" in server.warm("other", DOCUMENT[::-1]).text
    with serve(size=exported.block_bytes) as server:
        assert crowd(server) == 192
        server.cache("unpin", "doc")
        assert crowd(server) == 0
        for verb in ("pin", "export"):
            with pytest.raises(UserError, match="Only 0 of the 192"):
                server.cache(verb, "doc", *["absent"] * (verb == "export"))


def test_warming_replaces_a_name_only_while_it_is_not_pinned(serve, exported):
    with serve() as server:
        server.warm("doc", DOCUMENT[:64])
        server.warm("doc", DOCUMENT, cache_salt="tenant")
        server.cache("pin", "doc")
        pinned = server.prefixes()
        for prompt, salt in (DOCUMENT[::-1], "tenant"), (DOCUMENT[:64], "tenant"), (DOCUMENT, ""):
            refusal = server.warm("doc", prompt, cache_salt=salt)
            assert refusal.status_code == 400 and "is pinned" in refusal.text
        assert server.warm("doc", DOCUMENT, cache_salt="tenant").json() == pinned["doc"]
        assert server.http.put("/cache/import", content=exported.data).json() == pinned["doc"]
        assert server.prefixes() == pinned and pinned["doc"]["tokens"] == 192


@pytest.mark.parametrize(("verb", "pinned"), [("warm", True), ("import", True), ("import", False)])
def test_a_name_that_is_taken_meanwhile_is_not_replaced(serve, exported, monkeypatch, verb, pinned):
    with serve() as server:
        server.warm("other", DOCUMENT[:64])
        rival = server.store.names.all()["other"]
        rival, admit = rival.model_copy(update={"name": "doc", "pinned": pinned}), Catalog.admit
        monkeypatch.setattr(
            Catalog, "admit", lambda *args: (admit(*args), server.store.names.write(rival))
        )
        if verb == "warm":
            refusal = server.warm("doc", DOCUMENT)
        else:
            refusal = server.http.put("/cache/import", content=exported.data)
        assert refusal.status_code == 400 and server.store.names.all()["doc"] == rival


def test_removing_a_name_keeps_the_blocks_that_others_need(serve):
    with serve() as server:
        server.warm("long", DOCUMENT)
        server.warm("short", DOCUMENT[:64])
        server.ask([*DOCUMENT[:128], *DOCUMENT[:70]])
        removed = server.http.delete("/cache", params={"name": "long"}).json()
        assert removed["freed_bytes"] == server.form.block_bytes
        assert server.prefixes()["short"]["stored_tokens"] == 64
        assert server.store.stats().blocks == 3


def rewrite_last_block(change, data, block_bytes):
    block = blockfile.decode(data[-block_bytes:])
    return data[:-block_bytes] + b"".join(blockfile.encode(change(block)))


def with_kv(change):
    return partial(rewrite_last_block, lambda b: replace(b, arrays={"kv": change(b.arrays["kv"])}))


DAMAGE = {
    "not an exported prefix": lambda data, _: b"\xef\xbb\xbf" + data,
    "has format 2": lambda data, _: data[:8] + b"\2" + data[9:],
    "record is too long": lambda data, _: data[:12] + b"\xff" * 4 + data[16:],
    "far longer": lambda data, _: data[:12] + (5 << 20).to_bytes(4, "little") + data[16:],
    "cut short": lambda data, size: data[:-size],
    "follows its last block": lambda data, _: data + b"\n",
    "does not belong": lambda data, size: data[: -2 * size] + data[-size:] * 2,
    "model's shape": with_kv(lambda kv: kv.swapaxes(0, 1)),
    "NaN": with_kv(lambda kv: np.full_like(kv, 0x7FC0)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_import_is_refused_by_its_cause(serve, exported, cause):
    with serve() as server:
        data = DAMAGE[cause](exported.data, exported.block_bytes)
        refusal = server.http.put("/cache/import", content=data)
        assert (refusal.status_code, server.prefixes()) == (400, {})
        assert cause in refusal.json()["error"]["message"]


def test_no_flipped_bit_of_an_import_gets_in(serve, exported):
    rng, head = random.Random(0), len(exported.data) - 3 * exported.block_bytes
    places = [*range(32), *rng.sample(range(head + 200), 20), *rng.sample(range(head, 3 * head), 9)]
    with serve() as server:
        for at in [*places, len(exported.data) // 2, -1]:
            data = bytearray(exported.data)
            data[at] ^= 1 << rng.randrange(8)
            assert server.http.put("/cache/import", content=bytes(data)).status_code == 400
        assert server.store.stats().blocks == 0


def test_an_import_needs_the_same_weights_and_replaces_no_other_prefix(serve, exported):
    with serve(seed=bytes(32)) as server:
        assert "other weights" in server.http.put("/cache/import", content=exported.data).text
    with serve() as server:
        server.warm("doc", DOCUMENT[::-1])
        assert "Another prefix" in server.http.put("/cache/import", content=exported.data).text
        server.http.put("/cache/import", params={"name": "new"}, content=exported.data)
        assert list(server.prefixes()) == ["doc", "new"]


def test_an_export_with_a_damaged_block_leaves_no_file(serve, tmp_path):
    with serve() as server:
        server.warm("doc", DOCUMENT)
        next(tmp_path.glob("cache/blocks-1/*/*")).write_bytes(b"damaged")
        with pytest.raises(UserError, match="broke off"):
            server.cache("export", "doc", tmp_path / "prefix")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_what_cannot_be_done_says_why(serve, tmp_path):
    (taken := tmp_path / "taken").write_bytes(b"\xff")
    with serve() as server:
        server.warm("kept", DOCUMENT)
        for args, cause in {
            ("pin", "absent"): "No prefix is named 'absent'",
            ("rm", "two\nlines"): "printable characters",
            ("export", "doc", taken): "exists",
            ("warm", "doc", taken): "Use UTF-8",
            ("warm", "doc", "/dev/null"): "needs from 64 to 511",
            ("warm", "doc", "/dev/null", "--as", "request"): "not a JSON object",
            ("import", tmp_path / "absent"): "absent cannot be read",
            ("export", "kept", taken / "inside"): "inside cannot be written",
        }.items():
            with pytest.raises(UserError, match=cause):
                server.cache(*args)
        assert "Send one prompt" in server.warm("doc", [DOCUMENT, DOCUMENT]).text
        del server.statuses["cache"]
        assert "--cache-size" in server.http.get("/cache").text
    assert taken.read_bytes() == b"\xff"


def test_a_client_that_leaves_stops_its_warming(tmp_path):
    model, left = FakeModel(step_tokens=64), threading.Event()
    with CachingServer(model, tmp_path) as server:
        cancel = server.engine.cancel
        server.engine.cancel = lambda id: (cancel(id), left.set())
        model.after_step = lambda *_: left.wait(30)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/cache/warm?name=a", json={"prompt": [5] * 500}, timeout=1)
        eventually(lambda: left.is_set() and not server.engine.stats().running)
        assert (model.computed, server.prefixes()) == (64, {})


def test_format_1_is_still_imported_listed_and_written(tmp_path):
    sample = (SAMPLES / "format-1.prefix").read_bytes()
    with CachingServer(FakeModel(), tmp_path / "new") as server:
        server.http.put("/cache/import", content=sample).raise_for_status()
        assert server.ask([0] * 130, cache_salt="salt")[1] == 128
        assert server.http.get("/cache/export", params={"name": "sample"}).content == sample
        (record,) = tmp_path.glob("new/names-1/*")
    shutil.copy(SAMPLES / "format-1.json", record)
    (prefix,) = Catalog(DiskStore(tmp_path / "new")).listing()["prefixes"]
    assert (prefix["name"], prefix["stored_tokens"], prefix["pinned"]) == ("sample", 128, True)
