from tests.cli.shorthand import summary


def test_ia_finds_the_objects_and_ea_learns_more(run):
    run("fit", "--config=ia.yaml", "--run_dir=ia")
    assert "Reusing" in run("fit", "--config=ea.yaml", "--trainer.max_epochs=1", "--run_dir=ea")
    ia, ea = summary("ia")["metrics"], summary("ea")["metrics"]
    for control in ("centre", "random"):
        assert ia["test/macro_iou"] >= ia[f"test/{control}/macro_iou"] + 0.15
    assert ia["test/accuracy"] > 0.4
    assert ea["test/accuracy"] > ia["test/accuracy"] + 0.15
