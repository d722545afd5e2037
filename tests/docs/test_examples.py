import pytest

from tests.docs.examples import PAGES, ROOT
from tests.docs.reader import failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs_or_says_what_it_needs(page, home):
    errors = [
        f"{page.relative_to(ROOT)}:{example.line}: {example.text}\n{reason}"
        for example, reason in failures(page.read_text(), home)
    ]
    if errors:
        pytest.fail("\n".join(errors), pytrace=False)
