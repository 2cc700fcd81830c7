from contextlib import ExitStack

import pytest

from tests.cluster.api.cards import QWEN
from tests.page.chromium import Tab, chromium


@pytest.fixture(scope="module")  # no longer: Playwright keeps an event loop on this thread
def browser(tool):
    with chromium(tool("chromium")) as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """A test's tabs share one profile. None may have a fault, or call another host."""
    tabs = []

    def open_tab(url, **device):
        profile = (
            tabs[0].page.context if tabs else stack.enter_context(browser.new_context(**device))
        )
        tabs.append(Tab(profile, url))
        return tabs[-1]

    with ExitStack() as stack:
        yield open_tab
    for tab in tabs:
        assert tab.faults == []
        assert len({url.split("/")[2] for url in tab.requested}) == 1


@pytest.fixture(scope="module")
def card():
    return QWEN


@pytest.fixture
def server(scripted_server, card):
    """The real HTTP server with a scripted engine, whose replies begin in a thought."""
    server = scripted_server(card)
    server.engine.say("</think>hello world")
    return server


@pytest.fixture
def tab(server, open_tab):
    return open_tab(server.url)
