"""llama.cpp as a second opinion. Its source is enough, but for tests that run its programs."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from subprocess import PIPE

import httpx
import numpy as np
import pytest

# Importing takes longer than converting, so each line of arguments gets a fork of one process.
# The converter refuses a tokenizer that it has not seen, such as that of the test models.
_CONVERTER = """
import gc, json, os, sys
import convert_hf_to_gguf, torch._dynamo
from conversion.base import TextModel
from conversion.deepseek import DeepseekV32Model
from transformers import AutoTokenizer, PreTrainedTokenizerFast
TextModel.get_vocab_base_pre = lambda *_: "refact"
TextModel._set_vocab_glm = DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2
gc.freeze()
while line := sys.stdin.readline():
    log, *sys.argv[1:] = json.loads(line)
    if not os.fork():
        os.dup2(os.open(log, os.O_WRONLY), 1)
        os.dup2(1, 2)
        convert_hf_to_gguf.main()
        os._exit(0)
    print(os.wait()[1], flush=True)
"""
_CANDIDATES = 500
_PLAIN_TOKEN = "a"


class LlamaCpp:
    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout.absolute()

    @cached_property
    def _converter(self) -> subprocess.Popen:
        """It ends with its input, and so with this process."""
        command = [sys.executable, "-c", _CONVERTER]
        return subprocess.Popen(command, cwd=self.checkout, stdin=PIPE, stdout=PIPE, text=True)

    def convert(self, folder: Path, out: Path, *flags: str) -> Path:
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            line = [log.name, folder, "--outtype", "bf16", "--outfile", out, *flags]
            print(json.dumps(line, default=str), file=self._converter.stdin, flush=True)
            if self._converter.stdout.readline() != "0\n":
                raise RuntimeError(log.read() or "llama.cpp's converter could not be imported.")
        return out

    def quantize(self, source: Path, out: Path, mixture: str) -> Path:
        self._run(self._program("quantize"), "--allow-requantize", source, out, mixture)
        return out

    def split(self, source: Path, stem: Path) -> Path:
        self._run(self._program("gguf-split"), "--split-max-tensors", "16", source, stem)
        return min(stem.parent.glob(f"{stem.name}-*-of-*.gguf"))

    def logprobs(self, model: Path, tokens: list[int], vocab_size: int, *flags: str) -> np.ndarray:
        """[tokens, vocabulary], a token at a time. All but the likeliest share what is left."""
        rows = np.empty((len(tokens), vocab_size), np.float32)
        with self.server(model, *flags) as client:
            for end, row in enumerate(rows, 1):
                request = {
                    "prompt": tokens[:end],
                    "n_predict": 1,
                    "n_probs": _CANDIDATES,
                    # The server withholds the logprobs if it samples part of a character.
                    "logit_bias": [[_PLAIN_TOKEN, 1000]],
                }
                reply = client.post("/completion", json=request).raise_for_status().json()
                top = reply["completion_probabilities"][0]["top_logprobs"]
                likeliest = [entry["logprob"] for entry in top]
                row[:] = np.log(max(1 - np.exp(likeliest).sum(), 1e-30) / vocab_size)
                row[[entry["id"] for entry in top]] = likeliest
        return rows

    @contextmanager
    def server(self, model: Path, *flags: str) -> Iterator[httpx.Client]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self._program("server"), "-m", model, "--port", str(port)]
        command += ["--host", "127.0.0.1", "-c", "1024", "-np", "1", "-t", "1", "--offline", *flags]
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
            ) as client,
        ):
            try:
                while not _healthy(client):
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(log.read().decode(errors="replace"))
                    time.sleep(0.1)
                yield client
            finally:
                process.kill()

    def _program(self, name: str) -> Path:
        if not (path := self.checkout / f"build/bin/llama-{name}").exists():
            pytest.skip(f"needs {path}")
        return path

    def _run(self, *command) -> None:
        done = subprocess.run(command, cwd=self.checkout, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace"))


def _healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
