"""One explorer on a page, as a user finds their way about it."""

from typing import Any


def expect(locator: Any) -> Any:
    """Playwright's assertions, which retry. Imported late, so tests can skip without it."""
    from playwright.sync_api import expect

    return expect(locator)


class Screen:
    def __init__(self, page: Any, index: int = 0) -> None:
        self.page = page
        self.whole = page.locator(".nbsize-explorer").nth(index)
        self.grid = self.whole.get_by_role("treegrid")
        self.names = self.grid.locator(".rows .label")
        self.crumbs = self.whole.get_by_role("navigation").get_by_role("button")
        self.filter = self.whole.get_by_role("searchbox")
        self.count = self.whole.locator(".count")
        self.chart = self.whole.locator(".chart:not(.waiting) svg")
        self.verdicts = self.whole.locator(".verdict")
        self.figures = self.whole.locator(".figures")
        self.activity = self.whole.locator(".activity")
        self.alive = self.whole.locator(".alive tbody tr")

    def control(self, label: str) -> Any:
        return self.whole.locator(".controls").get_by_label(label, exact=True)

    def enter(self, label: str, text: str) -> None:
        self.control(label).fill(text)
        self.press("Enter")

    def row(self, path: str) -> Any:
        return self.grid.get_by_role("row").filter(has=self.page.get_by_title(path, exact=True))

    def cells(self, path: str) -> Any:
        return self.row(path).get_by_role("gridcell")

    def block(self, path: str) -> Any:
        return self.whole.locator(f'.block[title^="{path} "]')

    def click(self, button: str) -> None:
        self.whole.get_by_role("button", name=button, exact=True).click()

    def sort_by(self, label: str) -> None:
        self.grid.get_by_role("columnheader", name=label).get_by_role("button").click()

    def press(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)
