import io
import sys
from pathlib import Path

import pytest

from lightning_xai.cli.main import main
from lightning_xai.results import Results
from tests.results.fake_runs import evaluated


def comparison(**caveats):
    """Print a table as evaluate does."""
    scores = {"mine": {"gain": [0.75] * 9}, "random": {"gain": [0.5] * 9}}
    evaluated(Path("run"), scores, caveats=caveats)
    print(Results.load("run"))


def test_a_caveat_is_shown_and_its_row_does_not_stand_out(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    comparison(mine="It [never] converged.")
    printed = capsys.readouterr().out
    assert "mine is unreliable. It [never] converged." in printed
    rows = [line for line in printed.splitlines() if "0.750" in line or "0.500" in line]
    assert ["(unreliable)" in row for row in rows] == [True, False]
    assert not {"\x1b", "*"} & set("".join(rows))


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
