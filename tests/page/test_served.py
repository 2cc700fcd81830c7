"""The page in Chromium, on whole servers with small random models."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from moeray.cluster.embedded.environment import private_environment
from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, PATIENCE, Server, Service, free_port
from tests.page.test_images import noise

pytestmark = pytest.mark.slow


def test_from_the_start_through_a_chat_to_a_workers_death(open_tab, models, tmp_path):
    with Server(models.folder("k2.5-vision"), tmp_path) as server:
        eventually(server.workers, PATIENCE)
        tab = open_tab(f"{server.url}/v1")  # as the launcher prints it
        tab.give_key(KEY)
        tab.go("Cluster")
        expect(tab.page.locator(".worker .state")).to_have_text(["ready"] * 4)
        expect(tab.worker("expert-0")).to_contain_text(
            re.compile(r"127\.0\.0\.1.*\d MB", re.DOTALL)
        )

        tab.go("Chat")
        tab.set(temperature=0, max_tokens=8)
        tab.paste(noise(64))
        expect(tab.ask("hello world " * 40)).to_contain_text("Cached 0 tokens")
        expect(tab.ask("again")).to_contain_text(re.compile(r"Cached [1-9]\d+ tokens"))
        assert server.metric("encoded_images_total") == 1

        tab.go("Cluster")
        expect(tab.page.get_by_text(re.compile(r"^Experts \d+%"))).to_be_visible()
        expect(tab.page.get_by_text(re.compile(r"on disk, in [1-9]"))).to_be_visible()
        server.kill("expert-0")
        death = re.compile("ready.*1 restart.*SIGKILL", re.DOTALL)
        expect(tab.worker("expert-0")).to_contain_text(death)


def test_below_a_route_prefix_of_serves_proxy(open_tab, models, tmp_path):
    port = free_port()
    service = Service(port)
    service.http.base_url = url = f"{service.url}/llm"
    own = {"XDG_CACHE_HOME": str(tmp_path), "MOERAY_API_KEY": KEY}
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        subprocess.Popen(
            [sys.executable, "-m", "tests.page.proxied", models.folder("v2"), str(port)],
            env=private_environment(Path(home), os.environ | own),
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
        ),
    ):
        eventually(lambda: is_healthy(service), PATIENCE)
        tab = open_tab(url)
        tab.give_key(KEY)
        tab.set(max_tokens=8)
        expect(tab.ask("hello")).to_contain_text("Decode")
        tab.go("Cluster")
        expect(tab.worker("router")).to_contain_text("ready")
        expect(tab.page.get_by_text("on disk")).to_be_visible()
        assert all(address.startswith(url) for address in tab.requested)


def is_healthy(service):
    with suppress(httpx.TransportError):
        return service.http.get("/health").is_success
