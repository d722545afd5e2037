"""The demo, at its full size: it must show what it promises."""

from pathlib import Path

import lightning_xai as lx


def test_methods_find_the_object_where_a_blob_cannot_and_the_audit_finds_the_logo(run):
    printed = run(
        "demo", "--evaluation.explainers=[gradcam]", "--evaluation.metrics=[pointing_game]"
    )
    pointing = lx.load_results("demo/comparison").table["pointing_game"]
    assert pointing["gradcam"] > 0.25 > 0.1 > pointing.drop("gradcam").max()
    (first, *_) = lx.read_maps("demo/comparison", method="gradcam").values()
    assert min(first.values.shape[-2:]) >= 7
    assert "a likely shortcut for “stripes”: a recurring mark" in printed
    assert all(Path(page).is_file() for page in printed.splitlines()[-1].split()[1::2])
