"""Drives the playground in Chromium."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
)


class Playground:
    """One open page. It notes every request, script error and breach of the security policy."""

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.requests, self.faults = [], []
        self.panel = page.locator("[role=tabpanel]:visible")
        self.tokens = self.panel.locator(".token")
        self.error = self.panel.locator(".error")
        self.failures = self.panel.locator(".failures")
        self.stale = self.panel.get_by_text("Out of date")
        self.popover = page.get_by_role("tooltip")
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note_breach)
        page.goto(url)

    def _note_breach(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    @property
    def posted(self):
        return [r.post_data_json for r in self.requests if r.method == "POST"]

    def mode(self, name):
        self.page.get_by_role("tab", name=name).click()

    def fill(self, **values):
        for name, value in values.items():
            field = self.page.locator(f"[name={name}], [name$=_{name}]:visible")
            if isinstance(value, bool):
                field.set_checked(value)
            else:
                field.fill(str(value))

    def press_run(self):
        self.panel.locator("[name=run]").click()

    def run(self, **values):
        self.fill(**values)
        self.press_run()
        self.wait()

    def wait(self):
        expect(self.panel.locator("[name=run]")).not_to_have_text("Stop")

    def facts(self):
        return self.panel.locator(".facts").last.locator("li").all_text_contents()

    def rows(self, selector):
        """The cells of a table's body, with their white space evened out."""
        cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
        rows = self.panel.locator(f"{selector} tbody tr").evaluate_all(cells)
        return [[" ".join(cell.split()) for cell in row] for row in rows]

    def alternatives(self):
        """The popover's rows, as a token's text and its logprob."""
        expect(self.popover).to_be_visible()
        texts = self.popover.locator("bdi").all_text_contents()
        numbers = self.popover.locator("td:last-child").all_text_contents()
        return [(t, float(n.replace("−", "-"))) for t, n in zip(texts, numbers, strict=True)]

    def copy_code(self, language):
        self.panel.get_by_role("button", name="Copy as code").click()
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("button", name=f"Copy {language}").click()
        expect(dialog.get_by_role("status")).to_have_text("Copied")
        dialog.get_by_role("button", name="Close").click()
        return self.page.evaluate("navigator.clipboard.readText()")


# Not for the session: Playwright's event loop runs until it exits, and bars `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    names = (
        [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser"]
    )
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("no Chromium: put chromium on PATH, or name it in the variable CHROMIUM")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def open_playground(browser):
    """Every page must end its test with no fault, and no request to another origin."""
    opened = []

    def open_at(url, **options):
        context = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",  # without a GPU, an animation takes a whole core
            **options,
        )
        opened.append(Playground(context.new_page(), url))
        return opened[-1]

    yield open_at
    for ui in opened:
        ui.page.context.close()
    for ui in opened:
        assert ui.faults == []
        assert {urlsplit(r.url).netloc for r in ui.requests} == {urlsplit(ui.url).netloc}


@pytest.fixture
def ui(open_playground, server):
    """The page, set to short greedy replies."""
    opened = open_playground(server.url)
    opened.fill(temperature=0, max_tokens=6)
    opened.page.locator("[name=completion_max_tokens]").evaluate("field => field.value = 6")
    return opened
