"""Chatting in Chromium, with a scripted engine behind the real HTTP server."""

import re

import pytest
from playwright.sync_api import expect

from moeray.workers.engine.messages import Event, QueueFull
from tests.cluster.api.cards import QWEN
from tests.cluster.scripted import EOS_ID, ScriptedServer
from tests.page.chromium import LAN_NAME, PHONE, ended

pytestmark = pytest.mark.slow

CODE = 'if a < b:\n\tprint("é & </pre>")'
MARKDOWN = f"""# Title

Some **bold** text, `code`, setup.py and [a link](https://other.example/a).

| a | b |
|---|--:|
| 1 | 2 |

```python
{CODE}
```
"""
HOSTILE = [
    "<script>alert(1)</script>",
    '<img src="http://other.example/a.png" onerror="alert(1)">',
    '<iframe src="http://other.example"></iframe>',
    "<style>body { display: none }</style>",
    '<form id="chat"><input name="key"></form>',
    '<meta http-equiv="refresh" content="0;url=http://other.example">',
    "<svg onload=alert(1)>",
    "[a](javascript:alert(1))",
    "[b](data:text/html,hello)",
    "[c](/cache)",
    "![d](data:image/png;base64,AAAA)",
]


def go_on(server, request, text, ends=False):
    events = [Event(request.id, token, None, 1) for token in server.tokenizer.encode(text).ids]
    server.engine.emit(events + [Event(request.id, EOS_ID, "stop", 1)] * ends)


def test_a_reply_shows_its_prefill_then_its_thought_then_its_text(server, tab):
    server.engine.script = []
    reply, request = tab.send("hello"), server.engine.requests.get(timeout=60)
    total = len(request.prompt)
    server.engine.emit([Event(request.id, cached_tokens=1, computed=5)])
    expect(reply).to_contain_text(f"Prefill: 5 of {total} tokens · 1 cached")
    assert reply.get_by_role("progressbar").evaluate("bar => bar.value") == pytest.approx(5 / total)

    go_on(server, request, "let me see")
    expect(reply.get_by_text("Thinking…")).to_be_visible()
    expect(reply.get_by_role("progressbar")).to_be_hidden()
    go_on(server, request, "</think>One **two")
    expect(reply).to_contain_text("One **two")
    go_on(server, request, "** three", ends=True)
    expect(ended(reply).locator("strong")).to_have_text("two")
    expect(reply.get_by_text("let me see")).to_be_hidden()
    reply.get_by_text("Thoughts").click()
    expect(reply.get_by_text("let me see")).to_be_visible()
    rate = r"tokens at [\d.,]+/s"
    figures = ["Cached 1 token", f"Prefill {total - 1} {rate}", rf"Decode \d+ {rate}"]
    expect(reply.get_by_role("listitem")).to_have_text([*map(re.compile, figures)])

    tab.send("again")
    assert "<think>let me see</think>One **two** three" in server.prompt()


@pytest.mark.parametrize("host", ["127.0.0.1", LAN_NAME])
def test_markdown_and_copying_code(open_tab, host):
    with ScriptedServer(QWEN, api_key="k") as server:
        server.engine.say(f"</think>{MARKDOWN}")
        tab = open_tab(server.url.replace("127.0.0.1", host))
        assert tab.page.evaluate("isSecureContext") == (host != LAN_NAME)
        tab.give_key("k")
        reply = tab.ask("hello")
        expect(reply.get_by_role("heading")).to_have_text("Title")
        expect(reply.get_by_role("link")).to_have_attribute("href", "https://other.example/a")
        expect(reply.get_by_role("cell", name="2")).to_have_attribute("align", "right")
        for button, text in (("Copy the code", CODE), ("Copy the reply", MARKDOWN)):
            tab.button(button).click()
            expect(tab.button(button).locator("use")).to_have_attribute("href", "#tick")
            tab.box.clear()
            tab.box.press("Control+V")
            assert tab.box.input_value().strip() == text.strip()


def test_hostile_text_stays_text(server, tab):
    lines = "\n\n".join(HOSTILE)
    links = (
        '![e](http://other.example/b.png)\n\n[f](http://other.example "a\\" onfocus=\\"alert(1)")'
    )
    fence = '```"><img/src=x>\n</code></pre><img src=x>\n```'
    server.engine.say(f"{lines}</think>{lines}\n\n{links}\n\n{fence}\n\n{'>' * 300} deep")
    reply = tab.ask(HOSTILE[1])
    reply.get_by_text("Thoughts").click()
    for line in HOSTILE:
        expect(reply.get_by_text(line, exact=True)).to_have_count(2)
    expect(tab.questions).to_have_text(re.compile(re.escape(HOSTILE[1])))
    expect(tab.page.get_by_role("link", name=HOSTILE[1])).to_be_visible()
    expect(reply.get_by_role("link").nth(-2)).to_have_attribute("href", re.compile("b.png"))
    assert reply.locator('a:not([href^="http://other.example"])').count() == 0
    expect(reply.locator("pre")).to_have_text("</code></pre><img src=x>")
    foreign = "script, img, iframe, style, form, input, meta, [onfocus], [onload], a:not([rel])"
    assert tab.page.locator("article").locator(foreign).count() == 0


def test_the_policy_alone_would_stop_markup_and_other_hosts(tab):
    assert "TrustedHTML" in tab.page.evaluate(
        "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.message } }"
    )
    breach = """(attempt) => new Promise((resolve) => {
      addEventListener("securitypolicyviolation", ({ blockedURI, effectiveDirective }) => {
        if (blockedURI.includes("other")) resolve(effectiveDirective);
      });
      if (attempt === "image") new Image().src = "http://other.example/a.png";
      else fetch("http://other.example").catch(() => {});
    })"""
    assert tab.page.evaluate(breach, "image") == "img-src"
    assert tab.page.evaluate(breach, "fetch") == "connect-src"
    tab.page.reload()
    tab.faults.clear()
    tab.requested[:] = [tab.page.url]


def test_stop_cancels_the_request_and_keeps_what_came(server, tab):
    server.engine.say("</think>so far", ends=False)
    reply = tab.send("hello")
    expect(reply).to_contain_text("so far")
    tab.button("Stop").click()
    assert server.engine.cancelled.get(timeout=60) == server.engine.requests.get().id
    expect(ended(reply)).to_contain_text(re.compile("so far.*Stopped.*Cached 1", re.DOTALL))


def test_edit_and_retry_keep_the_earlier_versions(server, tab):
    tab.ask("first")
    server.engine.say("</think>one")
    tab.ask("second")
    server.engine.say("</think>two")
    tab.button("Retry").evaluate("button => { button.click(); button.click() }")
    expect(tab.replies.last).to_contain_text(re.compile("two.*2/2", re.DOTALL))
    ended(tab.replies.last)
    assert [server.prompt() for _ in range(3)][2].endswith(
        "second<|eos|><|turn|>assistant\n<think>"
    )

    tab.box.fill("a draft")
    tab.questions.first.get_by_role("button", name="Edit").click()
    tab.page.get_by_role("textbox", name="Edited message").fill("other")
    tab.page.keyboard.press("Enter")
    expect(tab.questions).to_contain_text(["other"])
    assert not re.search("first|second", server.prompt())
    ended(tab.replies.last)

    tab.page.reload()
    expect(tab.box).to_have_value("a draft")
    tab.button("Earlier version").click()
    expect(tab.questions).to_contain_text(["first", "second"])
    tab.button("Earlier version").click()
    expect(tab.replies).to_contain_text(["hello world", "one"])


def test_settings_reach_the_engine_and_empty_ones_are_the_servers(server, tab):
    tab.set(system="Be brief.", temperature=0, top_k=7, seed=5, max_tokens=2)
    tab.page.reload()
    expect(tab.ask("hello")).to_contain_text("Cut off")
    request = server.engine.requests.get()
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 7, 0.95)
    assert (sampling.seed, request.max_tokens) == (5, 2)
    assert "system\nBe brief." in server.tokenizer.decode(request.prompt)
    tab.button("Settings").click()
    tab.page.get_by_label("Thinking").select_option("Off")
    tab.page.keyboard.press("Escape")
    tab.ask("again")
    assert server.prompt().endswith("<think></think>")


def test_errors_are_shown_and_lose_nothing(server, tab):
    server.engine.refusal = QueueFull("<b>Too many.</b>")
    expect(tab.ask("my question")).to_contain_text("<b>Too many.</b>")

    tab.page.context.set_offline(True)
    tab.button("Retry").click()
    expect(tab.replies).to_contain_text("The server cannot be reached.")
    expect(tab.page.get_by_role("banner")).to_contain_text("Trying again")
    tab.page.context.set_offline(False)

    server.engine.refusal, server.engine.failure = None, "error"
    server.engine.say("</think>half", ends=False)
    tab.button("Retry").click()
    expect(tab.replies).to_contain_text(re.compile("half.*It broke", re.DOTALL))
    assert "my question" in server.prompt()


def test_a_message_that_cannot_be_stored_stays_in_the_box(server, tab):
    tools = tab.page.context.new_cdp_session(tab.page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    tab.box.fill("my question")
    tab.box.press("Enter")
    expect(tab.page.get_by_text("could not store the conversation")).to_be_visible()
    expect(tab.box).to_have_value("my question")


def test_a_text_model_takes_no_image(tab):
    tab.paste(b"a picture")
    expect(tab.page.get_by_text("This model takes no images")).to_be_visible()
    expect(tab.button("Attach images")).to_be_hidden()


def test_two_tabs_lose_nothing(server, tab, open_tab):
    tab.ask("shared")
    other = open_tab(tab.page.url)
    expect(other.questions).to_have_count(1)
    server.engine.say("</think>from the left", ends=False)
    tab.send("left")
    expect(other.replies.last).to_contain_text("from the left")

    server.engine.say("</think>from the right")
    other.replies.first.get_by_role("button", name="Retry").click()
    expect(other.replies).to_contain_text(["from the right"])
    other.ask("right")
    expect(tab.replies.first).to_contain_text("1/2")
    expect(tab.questions).to_contain_text(["shared", "left"])

    tab.page.reload()  # in the middle of its reply
    expect(tab.questions).to_contain_text(["shared", "right"])
    tab.button("Earlier version").click()
    expect(tab.replies).to_contain_text(["hello world", "from the left"])


def test_a_conversation_that_is_deleted_is_gone_from_every_tab(server, tab, open_tab):
    tab.ask("kept")
    tab.go("New chat")
    expect(tab.replies).to_have_count(0)
    server.engine.say("</think>so far", ends=False)
    expect(tab.send("doomed")).to_contain_text("so far")
    address, other = tab.page.url, open_tab(server.url)
    other.button("Delete doomed").click()
    assert server.engine.cancelled.get(timeout=60)
    expect(tab.replies).to_have_count(0)
    tab.page.goto(address)
    expect(tab.page).to_have_url(f"{server.url}/#/")
    expect(tab.page.locator("#list li")).to_have_text(["kept"])


def test_a_reply_goes_on_while_something_else_is_shown(server, tab):
    server.engine.say("</think>so far", ends=False)
    expect(tab.send("slow")).to_contain_text("so far")
    tab.go("New chat")
    expect(tab.replies).to_have_count(0)
    go_on(server, server.engine.requests.get(), " and the rest", ends=True)
    tab.go("slow")
    expect(ended(tab.replies)).to_contain_text("so far and the rest")


def test_it_follows_a_long_reply_until_the_reader_scrolls_up(server, tab):
    server.engine.say("</think>" + "line\n\n" * 60 + "middle", ends=False)
    reply, request = tab.send("hello"), server.engine.requests.get(timeout=60)
    expect(reply.get_by_text("middle")).to_be_in_viewport()
    reply.get_by_text("middle").hover()
    tab.page.mouse.wheel(0, -10_000)
    expect(tab.questions).to_be_in_viewport()
    go_on(server, request, "\n\nend", ends=True)
    ended(reply)
    expect(tab.questions).to_be_in_viewport()


def test_it_asks_for_the_key_until_it_is_right(open_tab):
    with ScriptedServer(api_key="sesame") as server:
        tab = open_tab(server.url)
        tab.give_key("wrong")
        expect(tab.page.get_by_text("The server refused that key.")).to_be_visible()
        tab.give_key(" sesame ")
        expect(tab.page.get_by_text(server.name)).to_be_visible()
        tab.page.reload()
        expect(tab.ask("hello")).to_contain_text("hello world")

        other = open_tab(server.url)
        other.page.get_by_label("Remember on this device").check()
        other.give_key("sesame")
        third = open_tab(server.url)
        expect(third.page.get_by_text(server.name)).to_be_visible()
        third.button("Settings").click()
        third.button("Forget the API key").click()
        expect(third.page.get_by_label("API key", exact=True)).to_be_visible()


def test_by_keyboard_alone(server, tab):
    server.engine.say("</think>so far", ends=False)
    keys = tab.page.keyboard
    expect(tab.box).to_be_focused()
    keys.type("a")
    keys.press("Shift+Enter")
    keys.type("b\n")
    expect(tab.replies).to_contain_text("so far")
    assert "a\nb" in server.prompt()
    keys.press("Escape")
    expect(tab.page.get_by_role("status")).to_have_text("The reply has ended.")
    ended(tab.replies)
    keys.press("Shift+Tab")
    expect(tab.button("Retry")).to_be_focused()
    keys.press("Enter")
    expect(tab.replies).to_contain_text("2/2")
    expect(tab.box).to_be_focused()
    for view in ("Chat", "Cluster"):
        tab.go(view)
        unnamed = r"- (button|link|textbox|progressbar|img)\b(?! \")"
        assert not re.search(unnamed, tab.page.locator("body").aria_snapshot())


def test_on_a_phone_in_the_dark(server, open_tab):
    tab = open_tab(server.url, **PHONE, color_scheme="dark")
    wide = "w" * 150
    server.engine.say(f"</think>{wide}\n\n```\n{wide}\n```\n\n|{wide}|\n|-|")
    tab.ask(wide)
    tab.button("Conversations").click()
    tab.go("New chat")
    expect(tab.page.locator("#list")).to_be_hidden()
    tab.page.go_back()
    expect(tab.replies).to_be_visible()
    overflowing = "all => all.filter((each) => each.scrollWidth > each.clientWidth).length"
    for view, shown in (("Chat", tab.replies), ("Cluster", tab.worker("router"))):
        tab.go(view)
        expect(shown).to_be_visible()
        assert tab.page.locator("html, main, .scroller").evaluate_all(overflowing) == 0
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(21, 24, 27)")
