"""The cluster view in Chromium. The HTTP server is real, and what the workers report is made up."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from moeray.cluster.placement import Member
from moeray.cluster.status import Report, Status
from tests.cluster.cache.served import CachingServer
from tests.cluster.scripted import CARD, ScriptedServer
from tests.workers.engine.fakes import FakeModel

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror=alert(1)> &amp; "a"'


def test_a_load_shows_before_the_key_is_given(open_tab):
    with ScriptedServer(api_key="k") as server:
        server.statuses |= {"attention": Status(), "expert": Status()}
        tab = open_tab(f"{server.url}/#/cluster")
        banner = tab.page.locator("header")
        expect(banner).to_contain_text("Loading the model: 0%")
        server.statuses["attention"] = Status("loading", progress=0.9)
        server.statuses["expert"] = Status("loading", progress=0.25)
        expect(banner).to_contain_text("Loading the model: 25%")
        tab.give_key("k")
        expect(tab.worker("attention-0")).to_contain_text("loading 90%")
        server.reset()
        expect(tab.worker("attention-0")).to_contain_text("ready")
        expect(banner.get_by_text("Loading")).to_be_hidden()


def test_each_workers_card_and_names_stay_text(open_tab):
    with ScriptedServer(replace(CARD, name=MARKUP)) as server:
        server.statuses["expert"] = Status(
            "failed",
            host=MARKUP,
            cpus=(4, 5),
            numa_node=0,
            resident_bytes=51_200_000_000,
            error=f"Error {MARKUP}",
            last_exit="It crashed.\nA stack",
            restarts=2,
            notices=(f"Notice {MARKUP}",),
        )
        tab = open_tab(f"{server.url}/#/cluster")
        card = tab.worker("expert-0")
        facts = ["failed", f"{MARKUP} · NUMA node 0", "51.2 GB · 2 cores · 2 restarts"]
        for text in (*facts, f"Error {MARKUP}"):
            expect(card.get_by_text(text, exact=True)).to_be_visible()
        card.locator("summary").click()
        server.statuses["expert"] = replace(server.statuses["expert"], state="down")
        expect(card).to_contain_text("down")
        expect(card.get_by_text("A stack")).to_be_visible()  # it has stayed open
        for text in (MARKUP, "expert-0 is down", f"Notice {MARKUP}"):
            expect(tab.page.get_by_text(text, exact=True)).to_be_visible()
        assert tab.page.locator("img").count() == 1  # the logo


@pytest.mark.parametrize(
    ("attention", "expert", "shares", "verdict"),
    [
        ({}, {"expert_seconds": 8, "expert_bytes": 4e11}, (80, 0, 20), "at 100 GB/s"),
        ({}, {"expert_seconds": 8, "expert_hits": 3, "expert_misses": 1}, (80, 0, 20), "25% of"),
        ({"transport_seconds": 6}, {"expert_seconds": 3}, (30, 60, 10), "faster link"),
        ({"preemptions": 1}, {"expert_seconds": 1}, (10, 0, 90), "--kv-tokens"),
    ],
)
def test_what_limits_the_speed(server, open_tab, monkeypatch, attention, expert, shares, verdict):
    ready = Status("ready")
    reports = [
        Report(Member(role="attention"), ready, {"step_seconds": 10} | attention),
        *(Report(Member(role="expert", index=index), ready, expert) for index in range(2)),
    ]
    monkeypatch.setattr(server, "reports", lambda: reports)
    speed = open_tab(f"{server.url}/#/cluster").page.get_by_role("region", name="Speed")
    expect(speed.get_by_role("listitem")).to_contain_text([f" {share}%" for share in shares])
    expect(speed).to_contain_text(verdict)


def test_rates_are_gains_over_time_even_across_a_restart(server, open_tab, monkeypatch):
    def count(generated, prefilled):
        counters = {"generated_tokens": generated, "prefilled_tokens": prefilled}
        reports = [Report(Member(role="attention"), Status("ready"), counters)]
        monkeypatch.setattr(server, "reports", lambda: reports)

    count(1000, 5000)
    tab = open_tab(server.url)
    tab.page.clock.pause_at(4_000_000_000)
    tab.page.reload()
    tab.go("Cluster")
    speed = tab.page.get_by_role("region", name="Speed")
    expect(speed).to_contain_text("0 waiting")
    count(1050, 600)
    tab.page.clock.run_for(2000)
    expect(speed.get_by_role("definition")).to_contain_text(["25.0 tokens/s", "300 tokens/s"])


def test_named_prefixes_are_pinned_and_removed(open_tab, tmp_path):
    name = f"{MARKUP} ?#+%2F/é"
    with CachingServer(FakeModel(), tmp_path) as server:
        for each, token in ((name, 1), ("other", 2)):
            server.warm(each, [token] * 130).raise_for_status()
        tab = open_tab(f"{server.url}/#/cluster")
        cache = tab.page.get_by_role("region", name="Prefix cache")
        expect(cache).to_contain_text(re.compile(r"of 1\.1 GB on disk, in 4 blocks"))
        expect(cache.get_by_role("listitem")).to_contain_text([name, "128 tokens"])
        for verb, other, pinned in (("Pin", "Unpin", True), ("Unpin", "Pin", False)):
            tab.button(f"{verb} {name}").click()
            expect(tab.button(f"{other} {name}")).to_be_focused()
            assert server.prefixes()[name]["pinned"] is pinned
        tab.button(f"Remove {name}").click()
        expect(cache.get_by_role("listitem")).to_have_count(1)
        assert [*server.prefixes()] == ["other"]
