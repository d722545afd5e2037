import re
from pkgutil import resolve_name

import pytest

from lightning_xai.evaluation.registry import EXPLAINERS
from tests.docs.examples import PAGES, ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        # The site's build checks the anchors of the generated reference.
        if anchor and path.parent.name != "api":
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_names_and_make_targets_exist(page):
    text = page.read_text()
    for name in re.findall(r"`(lightning_xai(?:\.\w+)+)", text):
        resolve_name(name)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?:`| +[#A-Z]|$)", text, re.MULTILINE)) <= set(
        targets
    )


def test_the_manual_names_every_method():
    page = (ROOT / "docs/methods.md").read_text()
    assert [name for name in EXPLAINERS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_packaged_configs_and_source_files_exist(page):
    text = page.read_text()
    for name in re.findall(r"`((?:cpu|paper|seeds|evaluate|data)/\w+\.yaml)`", text):
        assert (ROOT / "configs" / name).exists() or (ROOT / "sweeps" / name).exists(), name
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / "lightning_xai" / name).exists() or (ROOT / name).exists(), name
