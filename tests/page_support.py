"""Headless Chromium for the page's tests. It can reach nothing but this machine's loopback."""

import contextlib
import shutil
import time
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_SECONDS = 60
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


class Tab:
    """A page, with all that it has requested and all that went wrong in it."""

    def __init__(self, browser, url, **device):
        self.url = url
        self.page = browser.new_page(**device)
        self.page.set_default_timeout(1000 * PATIENCE_SECONDS)
        self.requests, self.problems = [], []
        self.page.on("request", lambda request: self.requests.append(request))
        # Chromium reports a violation of the Content-Security-Policy as an error in the console.
        self.page.on("console", lambda message: message.type == "error" and self.problems.append(message.text))
        self.page.on("pageerror", lambda error: self.problems.append(error.stack))
        self.page.on("dialog", lambda dialog: (self.problems.append("a script ran"), dialog.dismiss()))

    def open(self, *runs, **parameters):
        self.page.goto(f"{self.url}/#{urlencode({'run': runs} | parameters, doseq=True)}")
        self.settle()
        return self.page

    def settle(self):
        """Wait until the view that the URL names has its content."""
        view = self.parameters().get("view", ["overview"])[0]
        expect(self.page.locator(f"#view > .{view} :is(.card, .empty, .notice)").first).to_be_visible()
        expect(self.page.locator("#view [aria-busy]")).to_have_count(0)

    def parameters(self):
        return parse_qs(self.page.evaluate("location.hash")[1:])

    def sent_to(self, path):
        return [request for request in self.requests if urlsplit(request.url).path == path]

    def until(self, condition):
        """Playwright handles events only within its own calls, so this cannot sleep."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "it never came true"
            self.page.wait_for_timeout(50)

    def drawn(self, title="loss"):
        """The traces that plotly has drawn in a chart."""
        plot = self.page.locator("line-chart", has=self.page.get_by_role("heading", name=title)).first.locator(".plot")
        plot.scroll_into_view_if_needed()
        expect(plot.locator(".trace").first).to_be_attached()
        return plot.evaluate("plot => plot.data")

    def tab_to(self, locator):
        for _ in range(100):
            self.page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"The Tab key never reaches {locator}")
