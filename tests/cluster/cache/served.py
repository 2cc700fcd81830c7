"""A real engine and a real store behind the real HTTP server, without Ray."""

import asyncio

from typer.testing import CliRunner

from moeray.cluster.cache.catalog import Catalog
from moeray.cluster.cache.export import PageForm
from moeray.cluster.cache.store import DiskStore
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.cli import app
from moeray.workers.engine.engine import Engine
from moeray.workers.models.slots import snapshot_bytes
from tests.cluster.scripted import CARD, ScriptedServer, eventually
from tests.workers.engine.fakes import seed_of

SEED = bytes(range(32))


class CachingServer(ScriptedServer):
    def __init__(self, model, folder, size=1 << 30, seed=SEED, card=CARD, tower=None):
        super().__init__(card)
        self._tower = tower
        self.stuck, self.waiting = set(), 0  # methods that never answer; their open calls
        self.store, self.form = (
            DiskStore(folder, size),
            PageForm.of(seed, model.read_page(0), snapshot_bytes(model.spec)),
        )
        self._worker.close()
        self._worker = LinkServer("127.0.0.1", "attention-0")
        self.engine = Engine(
            model,
            self._worker.emit,
            store=self.store,
            seed=seed_of(seed),
            tower=tower,
            pixels=self._worker.pixels,
        )
        self._worker.start(self.engine)

    def __exit__(self, *_):
        self.engine.close()
        super().__exit__()

    async def call(self, role, method, *args):
        if method in self.stuck:
            self.waiting += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting -= 1
        if method == "tower_identity":
            return self._tower.identity()
        if method == "manage":
            return args[0](Catalog(self.store), *args[1:])
        return self.form if method == "page_form" else getattr(self.store, method)(*args)

    def cache(self, verb, *args):
        """What `moeray cache` prints, or raises."""
        command = ["cache", verb, "--url", self.url, *map(str, args)]
        return CliRunner().invoke(app, command, catch_exceptions=False).output

    def warm(self, name, prompt, **fields):
        body = {"prompt": prompt, **fields}
        return self.http.post("/cache/warm", params={"name": name}, json=body)

    def prefixes(self):
        return {prefix["name"]: prefix for prefix in self.http.get("/cache").json()["prefixes"]}

    def ask(self, prompt, **fields):
        """The reply's logprobs, and how much of the prompt was cached."""
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 2, **fields}
        reply = self.http.post("/v1/completions", json=body).json()
        eventually(lambda: not self.engine.stats().unsaved_pages)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"], cached
