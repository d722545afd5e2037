import io
import sys

import pytest

from lightning_xai.cli.main import main
from lightning_xai.cli.runs import print_comparison


def comparison(**caveats):
    means = {"test/images": 9, "test/mine/gain": 0.25, "test/random/gain": 0.5}
    counts = {("mine", "gain"): 9, ("random", "gain"): 9}
    print_comparison(means, "test", counts, {"gain": True}, {"random": None} | caveats)


def test_a_caveat_is_shown_and_no_row_stands_out(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    comparison(mine="It [never] converged.")
    printed = capsys.readouterr().out
    assert "mine is unreliable. It [never] converged." in printed
    rows = [line for line in printed.splitlines() if "0.250" in line or "0.500" in line]
    assert ["(unreliable)" in row for row in rows] == [True, False]
    assert "\x1b" not in "".join(rows)


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii", "utf-8"])
def test_any_text_is_printed_in_any_encoding(encoding, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["--version"]) == 0
    comparison(mine="−0.5 for 猫 in \udce9.png")
    stream.flush()
    printed = stream.buffer.getvalue().decode(encoding)
    arrow, caveat = ("↑", "−0.5 for 猫") if encoding == "utf-8" else ("^", r"-0.5 for \u732b")
    assert f"gain {arrow}" in printed
    assert rf"{caveat} in \udce9.png" in printed
