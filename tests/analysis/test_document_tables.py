import math
import shutil
from html import escape

import pytest
from markdown_it import MarkdownIt

from launcher.analysis.tables.digits import rounded
from launcher.study.ranking.spreads import Spread
from launcher.study.values import ABSENT

AWKWARD = [r"\input{x} 50% #1 & $a_b^c~", "[1] *a* _b_ <i>|`c`", '*--"é" λ Ω 中 ą 🙂', "&amp; ~~x~~ !`"]


def markdown(study, *args):
    """The cells of the table's rows, and the notes."""
    table, _, notes = study.cli("ls", "--format=markdown", *args).out.partition("\n\n")
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [heading, *rows], notes.strip()


@pytest.fixture
def grid(study):
    for lr, loss in ((1, 12.5), (2, 0.5), (3, 0.25)):
        for opt, factor in (("adam", 1), ("sgd", 2)):
            for seed in (0, 1):
                results = {"loss": loss * factor + 0.1 * seed, "score": lr * factor}
                study.add({"lr": lr, "opt": opt, "seed": seed}, results)
    return study


def test_a_table_has_means_with_aligned_digits_and_the_best_in_bold(grid):
    rows, notes = markdown(grid, "--over=seed", "--where=opt: sgd", "--best=loss,-score")
    assert rows == [
        ["lr", "loss", "score"],
        ["1", "25.050 ± 0.071", "2 (identical)"],
        ["2", "1.050 ± 0.071", "4 (identical)"],
        ["3", "**0.550 ± 0.071**", "**6** (identical)"],
    ]
    assert notes == "Mean ± standard deviation over seed (n = 2)."


def test_nothing_is_bold_without_a_direction_and_sort_gives_one(grid):
    output = grid.cli("ls", "--format=markdown", "--over=seed")
    assert "**" not in output.out and "--best" in output.err
    assert markdown(grid, "--over=seed", "--sort=-loss")[0][1][2] == "**25.050 ± 0.071**"
    assert "**" not in str(markdown(grid, "--over=seed", "--sort=loss", "--best="))
    assert "**" not in str(markdown(grid, "--over=seed", "--best=loss", "--top=2"))


def test_two_keys_give_rows_by_columns_and_a_flawed_setting_is_marked_and_never_bold(grid):
    verdict = dict.fromkeys(["rule", "step", "metric", "value", "reason"])
    for lr, seed in ((3, 1), (2, 0), (2, 1)):
        grid.add({"lr": lr, "opt": "adam", "seed": seed}, {"loss": 0.0}, status="pruned", pruned=verdict)
    rows, notes = markdown(grid, "--over=seed", "--columns=loss", "--best=loss")
    assert rows == [
        ["lr", "adam", "sgd"],
        ["1", "**12.550 ± 0.071**", "25.050 ± 0.071"],
        ["2", "-<sup>a</sup>", "1.050 ± 0.071"],
        ["3", "0.250<sup>b</sup>", "**0.550 ± 0.071**"],
    ]
    assert notes.endswith("<sup>a</sup> 2 pruned. <sup>b</sup> 1 pruned.")
    assert len(markdown(grid, "--over=seed", "--columns=loss", "--across=")[0]) == 7
    rows, _ = markdown(grid, "--where=seed: 0", "--across=train.lr")
    assert rows[0][:3] == ["opt", "loss, lr = 1", "loss, lr = 2"] and rows[1][2] == "-<sup>a</sup>"


def test_only_a_finite_finished_run_is_bold(flawed):
    rows, _ = markdown(flawed, "--where=lr > 2", "--best=loss")
    assert [(row[1], row[3]) for row in rows if "**" in row[3]] == [("done", "**0.5000**")]


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        ([(0.91234, 0.0123), (0.8, 0.02)], ["0.912 0.012 0", "0.800 0.020 0"]),
        ([(1234.5, 250.0), (-0.001, 300.0)], ["1234 250 0", "0 300 0"]),
        ([(0.99991,), (0.99994,)], ["0.99991  0", "0.99994  0"]),
        ([(0.5,), (3e30,), (9.999e-7,), (0.0,)], ["0.500  0", "3.00  30", "1.00  -6", "0.000  0"]),
        ([(12345678,), (True,)], ["12345678  0", "1  0"]),
        ([(1.5, 1e-15), (5e-324, 0.0)], ["1.5000 0.0000 0", "4.94 0.00 -324"]),
    ],
)
def test_digits_follow_the_spread(column, texts):
    spreads = [Spread(*(*each, ABSENT)[:2], 2) for each in column]
    assert [" ".join(map(str, each[:3])) for each in rounded(spreads)] == texts


def test_users_text_is_text_in_markdown(study):
    for text in AWKWARD:
        study.add({"tag": text}, {"a_b|c": 1.0})
    html = MarkdownIt("js-default", {"html": True}).render(study.cli("ls", "--format=markdown").out)
    assert all(f">{escape(text)}</t" in html for text in [*AWKWARD, "a_b|c"])


@pytest.mark.skipif(
    not shutil.which("pdflatex"), reason="needs pdflatex: apt install texlive-latex-recommended"
)
def test_latex_tables_compile(study, project):
    for text, loss in zip(AWKWARD, (-0.5, 1e-9, math.nan, 2.0), strict=True):
        for width in (8, 16):
            for seed in (0, 1):
                results = {"loss_%": loss * width * (1 + seed / 10), "n": width}
                status = "failed" if (loss, width, seed) == (2.0, 8, 1) else "done"
                study.add({"tag": text, "width": width, "seed": seed}, results, status=status)
    shapes = [["--over=seed"], ["--over=seed", "--across=width"], ["--top=6"], ["--top=2", "--across=tag"]]
    tables = [study.cli("ls", "--format=latex", "--best=loss_%", *args).out for args in shapes]
    assert r"\textbf{$-$8.40}" in tables[0] and r"\textbackslash{}input\{x\} 50\%" in tables[0]
    body = "\n\\bigskip\n\n".join(tables)
    project.write(
        "t.tex", rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    project.call("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "t.tex")
    assert "Missing character" not in (project.path / "t.log").read_text(errors="replace")


def test_a_mistake_is_explained(grid):
    for args, message in [
        ("--best=los", "Did you mean 'loss'"),
        ("--best=lr", "metrics: loss, score"),
        ("--across=loss", "not an hparam"),
        ("--across=seed --over=seed", "hparams: lr, opt"),
        ("--across=opt --columns=opt,loss", "share a cell"),
        ("--across=opt --columns=opt", "no metric"),
        ("--where=lr>9", "no runs"),
    ]:
        assert message in grid.cli("ls", "--format=latex", *args.split(), status=2).err
