import base64
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from lightning_xai.core import InputError
from lightning_xai.results.report import write_report
from tests.results.fake_runs import evaluated, noisy, trained

NAMES = ["=1+<b>a</b>&amp;", "_x_ 5% a/b|c", "$x^$ \\end{table} #~", "[*é猫*]`--"]
FILES = ["summary.json", "protocol.json", "config.yaml", "scores.parquet", "targets.parquet"]
FILES += ["defects.parquet", "score_curves.csv", "predictions.csv", "examples.npz"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.links = [], []
        self.feed(html.replace("<wbr>", ""))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("src", "href")]


def small(folder, images=8, **options):
    return evaluated(folder, {"cam": {"deletion": noisy(0.3, images)}}, **options)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A report in which every kind of name is full of markup."""
    folder = tmp_path_factory.mktemp("odd")
    metrics = [NAMES[0], "inside", *"abcdef"]
    for seed in (0, 1):
        evaluated(
            folder / f"<{seed}>",
            {
                name: {metric: noisy(0.5, 16, at + seed) for metric in metrics}
                for at, name in enumerate([*NAMES, "random"])
            },
            seed=seed,
            classifier=NAMES[2],
            labels=NAMES,
            curves=True,
            examples=2,
            caveats={NAMES[3]: NAMES[0]},
            assumptions=NAMES,
            defects=[(0, NAMES[1], "map is empty"), (1, NAMES[1], "map is empty")],
        )
    write_report([folder], folder)
    return folder


def test_names_stay_text_on_the_page_and_in_its_charts(odd):
    html = (odd / "report.html").read_text("utf-8")
    page = Page(html)
    assert set(NAMES) <= set(page.texts)
    assert "<b>a" not in html
    (chart,) = (link for link in page.links if link.startswith("data:image/svg"))
    drawn = ElementTree.fromstring(base64.b64decode(chart.partition(",")[2]))
    assert {*NAMES[:3], f"{NAMES[3]} (unreliable)"} <= set(drawn.itertext())


def test_the_page_needs_nothing_else(odd):
    html = (odd / "report.html").read_text("utf-8")
    links = Page(html).links
    assert len(links) > 10
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not re.search(r"url\((?!data:)|@import", html)


def test_the_page_counts_defects_over_seeds_and_starts_with_the_worst_map(odd):
    texts = list(filter(None, Page((odd / "report.html").read_text("utf-8")).texts))
    counts = texts[texts.index("Not finite") :]
    assert counts[counts.index(NAMES[1]) + 1 :][:4] == ["32", "0", "4", "0"]
    order = ["test/00000", "worst-scoring", "test/00001", "typical"]
    assert [text for text in texts if text in order] == order


def test_names_stay_text_in_markdown(odd):
    html = MarkdownIt().enable("table").render((odd / "table.md").read_text("utf-8"))
    assert {*NAMES[:3], f"{NAMES[3]} (unreliable)"} <= set(Page(html).texts)
    assert f"Caveat: {NAMES[3]} is unreliable. For 2 of 2 seeds: {NAMES[0]}" in Page(html).texts


def test_no_name_is_a_formula_in_csv(odd):
    text = (odd / "table.csv").read_text("utf-8")
    assert f",'{NAMES[0]},False,'{NAMES[0]}," in text
    assert not re.search(r'(^|,)"?=', text, re.MULTILINE)


@pytest.mark.skipif(not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="needs LaTeX")
@pytest.mark.parametrize("name", ["table", "paper"])
def test_the_latex_compiles_alone_and_inside_a_paper(odd, name):
    (odd / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}Afterwards\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", name]
    done = subprocess.run(command, cwd=odd, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
    text = subprocess.check_output(["pdftotext", f"{name}.pdf", "-"], cwd=odd, encoding="utf-8")
    for part in ("=1+<b>a</b>&amp;", "5% a/b|c", "\\end{table} #", "[U+732B]", "continued"):
        assert part in text
    assert ("Afterwards" in text) == (name == "paper")


@pytest.mark.parametrize("name", FILES)
def test_a_run_with_a_missing_cut_or_foreign_file_is_named_and_left_out(runs, written, name):
    whole = small(runs / "whole")
    missing, cut, foreign = (shutil.copytree(whole, runs / it) for it in ("a", "b", "c"))
    (missing / name).unlink()
    content = (whole / name).read_bytes()
    (cut / name).write_bytes(content[: len(content) // 2].rstrip())
    (foreign / name).write_bytes(b"[1, 2]\n")
    result = written()
    assert result.report.runs == [whole]
    for folder, reason in zip((missing, cut, foreign), result.report.left_out, strict=True):
        assert reason.startswith(f"{folder}: ")
        assert name in reason
        assert reason in Page(result.html).texts


@pytest.mark.parametrize("name", ["scores.parquet", "targets.parquet", "predictions.csv"])
def test_a_file_of_another_run_is_noticed(runs, written, name):
    shutil.copy(small(runs / "a", images=9) / name, small(runs / "b"))
    (reason,) = written().report.left_out
    assert "does not match" in reason


def test_the_scores_of_another_seed_are_noticed(runs, written):
    other = evaluated(runs / "a", {"cam": {"deletion": noisy(0.3, 8, seed=1)}}, seed=1)
    shutil.copy(other / "scores.parquet", small(runs / "b"))
    (reason,) = written().report.left_out
    assert "its deletion is not that in summary.json" in reason


@pytest.mark.parametrize("name", ["summary.json", "protocol.json"])
def test_a_newer_format_is_left_out(runs, name):
    path = small(runs / "a") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match=f"(?s)no run to report on.*{name} has format 2.*upgrade"):
        write_report([runs], runs / "out")
    assert not (runs / "out").exists()


def test_runs_are_found_once_at_any_depth(runs, written):
    deep = trained(runs / "sweep" / "trial" / "run", {"test/accuracy": 1})
    (runs / "config.yaml").write_text("a project's own")
    (runs / "wandb" / "files").mkdir(parents=True)
    (runs / "wandb" / "files" / "config.yaml").touch()
    (runs / "sweep" / "up").symlink_to(runs)
    report = written(runs, deep).report
    assert (report.runs, report.left_out) == ([deep], [])


@pytest.mark.parametrize("name", ["report.html", "table.csv", "table.tex", "table.md"])
def test_only_an_earlier_report_is_replaced(runs, tmp_path, name):
    out = tmp_path / "out"
    write_report([small(runs / "a")], out)
    first = {file: file.read_bytes() for file in out.iterdir()}
    write_report([runs], out)
    assert {file: file.read_bytes() for file in out.iterdir()} == first
    small(runs / "b", seed=1)
    (out / name).write_text("my own")
    before = {file: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(InputError, match=f"{name} was not written by a report"):
        write_report([runs], out)
    assert {file: file.read_bytes() for file in out.iterdir()} == before
