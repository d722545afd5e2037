"""A headless Chromium, in which every page must load without an error or a request."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.pages.visits import NARROW, WIDE, Visit

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


# Playwright keeps an event loop running, which other modules' tests must not meet.
@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        stop = pytest.fail if os.environ.get("LIGHTNING_XAI_REQUIRE_BROWSER") else pytest.skip
        stop(f"The pages' tests need one of {', '.join(BROWSERS)} on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture(params=[WIDE, NARROW], ids=["wide", "narrow"])
def width(request):
    return request.param


@pytest.fixture
def visit(browser):
    visits = []

    def visit(path, width=WIDE, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        visits.append(Visit(page, Path(path).resolve()))
        return visits[-1]

    yield visit
    for one in visits:
        one.page.close()
    assert [fault for one in visits for fault in one.faults] == []
