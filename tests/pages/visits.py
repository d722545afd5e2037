"""A page as its reader finds things in it: by their roles and labels."""

import io

import numpy as np
from PIL import Image

WIDE, NARROW = 1280, 375
HOSTILE = [
    "</script><script>alert(1)</script>",
    "</noscript><img src=x onerror=alert(2)><!--",
    "\"double\" 'single' \\ &amp; `${alert(3)}`",
    "__proto__",
    "constructor",
    "line\u2028separator",
]


class Visit:
    def __init__(self, page, path):
        self.page, self.faults = page, []
        page.set_default_timeout(20_000)
        own = (path.as_uri(), path.with_name(f"{path.stem}-pictures").as_uri() + "/", "data:")
        page.on("request", lambda sent: sent.url.startswith(own) or self.faults.append(sent.url))
        page.on("console", lambda message: self.faults.append(message.text))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("dialog", lambda alert: (self.faults.append(alert.message), alert.dismiss()))
        page.goto(path.as_uri())
        self.cards, self.large = page.locator(".window article"), page.get_by_role("dialog")

    def names(self):
        return self.cards.locator(".name").all_text_contents()

    def status(self):
        return self.page.get_by_role("status").text_content()

    def menu(self, label):
        return self.page.get_by_role("combobox", name=label, exact=True)

    def choose(self, label, text):
        self.menu(label).select_option(index=self.options(label).index(text))

    def options(self, label):
        return self.menu(label).locator("option").all_text_contents()

    def filters(self):
        offered = self.page.locator(".filters > :visible")
        return offered.evaluate_all("all => all.map(one => one.firstChild.textContent.trim())")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def focused(self):
        return self.page.locator(":focus").text_content()

    def fits(self):
        """Return whether the page needs no scrolling sideways."""
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def pixels(element):
    element.locator("img").evaluate_all("all => Promise.all(all.map(one => one.decode()))")
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).astype(int)


def extent(found):
    """Return the left, top, right and bottom of the true pixels, from 0 to 1."""
    rows, columns = np.nonzero(found)
    corners = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    return np.array(corners) / (found.shape[::-1] * 2)
