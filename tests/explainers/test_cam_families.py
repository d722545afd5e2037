import pytest

from tests.explainers.cam_support import FAMILIES, PAGE, TABLE, TOLERANCE, check, support_table

every_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)


@every_family
def test_the_map_is_right_at_square_and_non_square_sizes(family):
    assert [height == width for height, width in family.sizes] == [True, False]
    for outcome in check(family):
        assert outcome.is_right, outcome


@every_family
def test_wrong_axes_would_fail_the_check(family):
    for outcome in check(family):
        mistakes = {name: error for name, error in outcome.errors.items() if name != "right"}
        assert len(mistakes) == (3 if family.prefix else 2)
        assert min(mistakes.values()) > 100 * TOLERANCE, mistakes


def test_the_support_table_is_current():
    written = TABLE.search(PAGE.read_text("utf-8"))[0]
    assert written == support_table(), "Run python -m tests.explainers.cam_support"
