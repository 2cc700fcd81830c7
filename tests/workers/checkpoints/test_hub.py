"""Hub names, through the real client and a small hub on loopback."""

import errno
import hashlib
import json
import os
import re
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.hub_errors import asking_hub
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from tests.support.mmproj import NAME, write_mmproj, write_text_model

REPO, COMMIT = "owner/model", "c" * 40
# The client reads its settings when it is imported, so each call gets a process.
RESOLVE = """
import sys
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.errors import UserError
try:
    print(resolve(sys.argv[1]))
except UserError as error:
    print(error)
"""
PLAN = """
import sys
from moeray.cluster.cli import app
app(["plan", sys.argv[1], "--memory", "64GB", "--served-model-name", "it"])
"""
PREPARE = """
import shutil, sys, types
from moeray.cluster.planning.config import prepare
from moeray.cluster.settings import Settings
from moeray.workers.errors import UserError
try:
    print(prepare(Settings(model=sys.argv[1], memory="5GB")).checkpoint.files[0])
except UserError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.sent += self.wfile.write(self.do_HEAD())

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.wfile.write(self.answer(self.tree(asked)))

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        files = self.server.files
        name = re.sub(f"^/{REPO}/resolve/({COMMIT}|{self.server.revision})/", "", path)
        self.server.requests.append(name)
        if re.search("/(tree|revision)/main", path) and self.server.revision != "main":
            body = b""
        elif path.startswith(f"/api/models/{REPO}/tree/"):
            body = self.tree(files)
        elif path.startswith(f"/api/models/{REPO}"):
            body = json.dumps({"id": REPO, "sha": COMMIT}).encode()
        else:
            body = files.get(name, b"")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(span[1]) : int(span[2]) + 1]
        return self.answer(body)

    def tree(self, names):
        files = {name: self.server.files[name] for name in names}
        return json.dumps(
            [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
        ).encode()

    def answer(self, body):
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.files, self.requests, self.sent = home, {}, [], 0
        self.revision = "main"  # the only one

    def publish(self, folder):
        self.files |= {file.name: file.read_bytes() for file in folder.iterdir()}

    def resolve(self, name, script=RESOLVE) -> str:
        """The path, or the message."""
        self.requests.clear()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, name]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.progress = done.stderr
        return done.stdout.strip()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_safetensors_download_once_with_progress(hub, models):
    source = models.folder("v2", sharded=True)
    hub.publish(source)
    hub.files |= {"pytorch_model.bin": b"weights again", "modeling.py": b"code"}
    folder = Path(hub.resolve(REPO))
    assert "100%" in hub.progress
    assert sorted(os.listdir(folder)) == sorted(os.listdir(source))
    assert open_checkpoint(folder)[0].spec == open_checkpoint(source)[0].spec

    assert hub.resolve(REPO) == str(folder)
    assert hub.requests == []

    for pattern in ("model-00002-*", "tokenizer_config.json"):
        [lost] = folder.glob(pattern)
        lost.unlink()
        assert hub.resolve(REPO) == str(folder) and lost.exists()


def test_a_model_with_settings_among_its_tensors_is_planned_and_downloaded(hub, models):
    hub.publish(models.folder("flash-next"))
    assert "n-gram table" in hub.resolve(REPO, PLAN)
    assert open_checkpoint(hub.resolve(REPO))[0].spec.tables


def test_an_unknown_architecture_is_refused_before_its_weights_download(hub, models):
    hub.publish(models.folder("v2"))
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "architecture 'mamba'" in hub.resolve(REPO)
    assert "config.json" in hub.requests and "model.safetensors" not in hub.requests


def test_a_gguf_of_an_unknown_type_is_refused_before_it_downloads(hub, models):
    data, name = bytearray(models.gguf("v3").read_bytes()), b"token_embd.weight"
    data[data.index(name) + len(name) + struct.calcsize("<I2Q")] = 135
    hub.files = {"v3-IQ2_BN.gguf": data}
    message = hub.resolve(f"{REPO}:IQ2_BN")
    assert message.startswith(f"{REPO}/v3-IQ2_BN.gguf: ") and "moeray cannot run" in message
    assert not list(hub.home.rglob("*.gguf"))


def test_a_model_without_a_prediction_layer_is_refused_before_it_downloads(hub, models):
    hub.publish(models.folder("v2"))
    message = hub.resolve(REPO, RESOLVE.replace("argv[1]", "argv[1], mtp=True"))
    assert f"{REPO} has none" in message and not list(hub.home.rglob("blobs"))


def test_one_quantization_of_several(hub, models):
    shards = open_checkpoint(models.gguf("v2", split=True))[0].files
    hub.files = {f"BF16/{shard.name}": shard.read_bytes() for shard in shards}
    hub.files |= dict.fromkeys(("v2-F16.gguf", "mmproj-BF16.gguf"), b"not wanted")
    for name in (REPO, f"{REPO}:Q2_K"):
        message = hub.resolve(name)
        assert "Choose one" in message and "v2-F16" in message

    path = Path(hub.resolve(f"{REPO}:bf16"))
    assert len(open_checkpoint(path)[0].files) == len(shards)
    assert "v2-F16.gguf" not in hub.requests
    assert hub.resolve(f"{REPO}:BF16") == str(path) and hub.requests == []


@pytest.mark.parametrize("gguf", [False, True], ids=["safetensors", "gguf"])
def test_planning_reads_only_the_headers(hub, models, gguf):
    source = models.gguf("v3", split=True) if gguf else models.folder("v3", sharded=True)
    if gguf:
        hub.files = {shard.name: shard.read_bytes() for shard in open_checkpoint(source)[0].files}
    else:
        hub.publish(source)
    assert "it: 3 layers, 4 of 16 experts" in hub.resolve(REPO, PLAN)
    assert 0 < hub.sent < sum(map(len, hub.files.values())) / 5
    assert not list(hub.home.rglob("blobs"))


def test_a_model_that_does_not_fit_is_refused_before_it_downloads(hub, models):
    hub.publish(models.folder("v2"))
    assert "but 1.0 GB is available" in hub.resolve(REPO, PREPARE.replace("5GB", "1GB"))
    assert not list(hub.home.rglob("blobs"))
    assert Path(hub.resolve(REPO, PREPARE)).read_bytes() == hub.files["model.safetensors"]


def test_so_is_one_that_the_disk_has_no_room_for(hub, models):
    hub.publish(models.folder("v2"))
    free = len(hub.files["model.safetensors"]) - 1
    full = f"shutil.disk_usage = lambda _: types.SimpleNamespace(free={free})\ntry:"
    assert "GB more of disk" in hub.resolve(REPO, PREPARE.replace("try:", full))
    assert not list(hub.home.rglob("*.safetensors"))


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", COMMIT])
def test_a_revision(hub, models, revision):
    hub.files, hub.revision = {"v3-F16.gguf": models.gguf("v3").read_bytes()}, revision
    assert "could not be downloaded" in hub.resolve(REPO)
    assert "it: 3 layers" in hub.resolve(f"{REPO}@{revision}", PLAN)
    path = Path(hub.resolve(f"{REPO}@{revision}:F16"))
    assert path.read_bytes() == hub.files["v3-F16.gguf"]
    assert hub.resolve(f"{REPO}@{revision}") == str(path) and hub.requests == []


def test_a_name_that_the_hub_does_not_know(hub):
    message = hub.resolve("nobody/nothing")
    assert "could not be downloaded" in message and "Check the name" in message


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_cache_that_cannot_be_written(number):
    with pytest.raises(UserError, match="HF_HOME"), asking_hub(REPO):
        raise OSError(number, "No")


def test_a_failure_of_our_own_is_not_called_a_failed_download(hub, models):
    hub.publish(models.folder("v2"))
    broken = RESOLVE.replace("try:", "sys.modules[resolve.__module__].read_config = None\ntry:")
    message = hub.resolve(REPO, broken + "except TypeError:\n    print('passed on')")
    assert message == "passed on"


def test_a_local_path_wins_over_a_hub_name(tmp_path, monkeypatch):
    (tmp_path / REPO).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert resolve(REPO) == tmp_path / REPO


@pytest.mark.parametrize(
    "name", ["models/absent.gguf", "/absent/model", "absent", "./a/b", "~x/y", "a/b@../c"]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(UserError, match="does not exist"):
        resolve(name)


def test_a_path_that_cannot_be_looked_up():
    with pytest.raises(UserError, match="cannot be read"):
        resolve("a" * 300)


def test_a_gguf_comes_with_one_tower_unless_images_are_off(hub, models, tmp_path):
    model = write_text_model(tmp_path / "text.gguf").read_bytes()
    tower = write_mmproj(tmp_path / "tower.gguf", models.reference(NAME)).read_bytes()
    hub.files = {f"{type}/Small-{type}.gguf": model for type in ("Q4_0", "Q8_0")}
    hub.files |= {f"mmproj-{name}.gguf": tower for name in ("F32", "F16", "Large-BF16")}
    hub.resolve(f"{REPO}:Q4_0", RESOLVE.replace("argv[1]", "argv[1], images=False"))
    assert not any("mmproj" in name for name in hub.requests)

    checkpoint, _ = open_checkpoint(hub.resolve(f"{REPO}:Q8_0"))
    assert {name for name in hub.requests if "mmproj" in name} == {"mmproj-F16.gguf"}
    assert [file.name for file in checkpoint.tower.stamps] == ["mmproj-F16.gguf"]


def test_a_tower_that_the_model_cannot_use_is_not_downloaded(hub, models, tmp_path):
    tower = write_mmproj(tmp_path / "tower.gguf", models.reference(NAME)).read_bytes()
    hub.files = {"v3-F16.gguf": models.gguf("v3").read_bytes(), "mmproj-F16.gguf": tower}
    hub.resolve(REPO)
    assert [file.name for file in hub.home.rglob("*-F16.gguf")] == ["v3-F16.gguf"]


def test_safetensors_come_with_their_processors_settings(hub, models):
    hub.publish(source := models.folder(NAME))
    found = open_checkpoint(hub.resolve(REPO))[0].spec.vision
    assert found and found == open_checkpoint(source)[0].spec.vision
