"""Headless Chromium, and the page as a user works it."""

import base64
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE = 120_000  # milliseconds
LAN_NAME = "llm.test"  # loopback too, but no secure context
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"),
    f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}
PASTE = """async (box, [name, type, encoded]) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  clipboardData.items.add(new File([bytes], name, { type }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


@contextmanager
def chromium(path):
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Tab:
    def __init__(self, profile, url):
        self.page = page = profile.new_page()
        self.faults = []  # uncaught errors, and breaches of the content security policy
        self.requested = []
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note)
        page.on("dialog", self._confirm)
        page.goto(url)
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.get_by_role("article", name="You")
        self.replies = page.get_by_role("article", name="The model")

    def _note(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _confirm(self, dialog):
        if dialog.type != "confirm":
            self.faults.append(f"{dialog.type}: {dialog.message}")
        dialog.accept()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def go(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def give_key(self, key):
        self.page.get_by_label("API key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def set(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))
        self.button("Done").click()

    def paste(self, data, kind="image/png", name="image.png"):
        self.box.evaluate(PASTE, [name, kind, base64.b64encode(data).decode()])

    def send(self, text):
        """Returns the reply, as soon as it has begun."""
        count = self.replies.count()
        self.box.fill(text)
        self.button("Send").click()
        expect(self.box).to_have_value("")
        return self.replies.nth(count)

    def ask(self, text):
        return ended(self.send(text))

    def worker(self, name):
        return self.page.locator(".worker").filter(has=self.page.get_by_text(name, exact=True))


def ended(reply):
    expect(reply.get_by_role("button", name="Retry")).to_be_visible()
    return reply
