"""Headless Chromium, and a tab that remembers what went wrong in it."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

WAIT_MS = 60_000
_POLL_MS = 100
_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Without these, Chromium calls its maker's servers.
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 10.77.0.*",
    # The address bar's popups are pages of their own, which cost more time than the tests' pages.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,MediaRouter,OptimizationHints",
]


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("the dashboard's tests need `chromium` on PATH")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


class Tab:
    """`errors` gathers the console's errors, policy violations among them, and exceptions."""

    def __init__(self, page, url):
        self.page, self.url, self.errors, self.requests = page, url, [], []
        page.set_default_timeout(WAIT_MS)
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("request", lambda request: self.requests.append(request.url))

    def open(self, path, token=None):
        self.page.goto(self.url + path + (f"#token={token}" if token else ""))

    def tolerate(self, text):
        """Chromium logs every refused request as an error, even one that the page expects."""
        self.errors = [error for error in self.errors if text not in error]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def chart(self, title):
        return self.page.get_by_role("figure", name=title, exact=True)

    def stat(self, label):
        """A figure in a page's header."""
        return self.page.locator(f'dt:text-is("{label}") + dd')

    def column(self, table, title):
        """The cells below a title, which must stay in its place."""
        region = self.page.get_by_role("region", name=table, exact=True)
        header = region.get_by_role("columnheader", name=title, exact=True)
        return region.locator(f"td:nth-child({header.evaluate('th => th.cellIndex') + 1})")

    def upload(self, files):
        """Choose files, given as contents by name, in the page's first file input."""
        chosen = [{"name": n, "mimeType": "text/plain", "buffer": b} for n, b in files.items()]
        self.page.locator("input[type=file]").first.set_input_files(chosen)

    def downloaded(self, control):
        with self.page.expect_download() as download:
            control.click()
        return download.value.path().read_bytes()

    def submit(self):
        """Submit what the editor holds. Gives the id of the new job or sweep."""
        self.button("Submit").click()
        expect(self.page).to_have_url(re.compile("/(jobs|sweeps)/"))
        return self.page.url.rpartition("/")[2]

    def until(self, condition):
        """The first true value of `condition()`. The browser's events keep coming meanwhile."""
        for _ in range(WAIT_MS // _POLL_MS):
            if value := condition():
                return value
            self.page.wait_for_timeout(_POLL_MS)
        raise TimeoutError("the condition never held")

    def traces(self, title):
        """What plotly was last given to draw."""
        canvas = self.chart(title).locator(".canvas")
        return canvas.evaluate("canvas => JSON.parse(JSON.stringify(canvas.data ?? []))")

    def lines(self, title):
        """The chart's curves, without their bands and marks."""
        return [trace for trace in self.traces(title) if "marker" in trace and "line" in trace]
