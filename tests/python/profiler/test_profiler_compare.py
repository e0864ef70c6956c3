"""`ridgeline compare`."""

import dataclasses
import re
from pathlib import Path

import pytest

from profiles import MS, line_at, steady_report
from ridgeline._cli import main

SAMPLES = Path(__file__).parents[1] / "samples"


def compared(capsys, tmp_path, *reports, options=()):
    paths = [
        each if isinstance(each, Path) else each.save_json(tmp_path / f"{index}.json")
        for index, each in enumerate(reports)
    ]
    assert main(["compare", *map(str, paths), *options]) == 0
    return re.sub(" +", " ", capsys.readouterr().out)


def test_by_step_layer_and_line(capsys, tmp_path):
    before = steady_report(
        10,
        [
            line_at(1, "import torch", 900),
            line_at(5, "x = load()", 80),
            line_at(6, "x = x + 1", 10),
            line_at(7, "y = f(x)", 40),
            line_at(8, "x = x + 1", 20),
            line_at(9, "log(y.item())", 50),
        ],
    )
    moved = [
        line_at(11, "  y = f(x)", 20),
        line_at(12, "  x = x + 1", 2),
        line_at(13, "  log(y)", 3),
        dataclasses.replace(line_at(2, "x = load()", 5), file="/new/data.py", function="load"),
    ]
    after = steady_report(5, moved, norm_ms=1, prefix="module.")
    text = compared(capsys, tmp_path, before, after, options=["--html", str(tmp_path / "c.html")])
    assert text.startswith("A step took 20.0 ms and now takes 6.000 ms: 3.33x as fast.\n")
    assert "\n 8.000 1.000 -7.000 train.py:5 -> data.py:2 x = load()" in text
    assert "\n 4.000 4.000 +0.000 train.py:7 -> train.py:11 y = f(x)" in text
    assert "\n 2.000 0.400 -1.600 train.py:8 -> train.py:12 x = x + 1" in text
    assert "\n 1.000 -1.000 train.py:6 (gone) x = x + 1" in text
    assert "\n 0.600 +0.600 train.py:13 (new) log(y)" in text
    assert "\n 3.000 0.200 -2.800 Net.block.norm -> Net.module.block.norm GroupNorm" in text
    assert "\n 3.000 0.200 -2.800 GroupNorm" in text
    assert "import" not in text
    assert "train.py:5 -&gt; data.py:2" in (tmp_path / "c.html").read_text()


def test_a_first_release_profile_beside_a_new_one(capsys, tmp_path):
    line = dataclasses.replace(line_at(9, "return norm(x)", 1), gpu_ns=2 * MS)
    text = compared(capsys, tmp_path, SAMPLES / "profile-1.json", steady_report(4, [line]))
    assert "These are totals" in text
    assert "0.002 2.000 +1.998 model.py:2 -> train.py:9 return norm(x)" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json", "p.json"], "missing.json"),
        (["p.json", "notes.txt"], "notes.txt cannot be read as a profile"),
        (["p.json", "p.json", "--html", "notes.txt"], "is no HTML report"),
        (["p.json", "p.json", "--html", "p.json"], "is no HTML report"),
    ],
)
def test_it_refuses(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    steady_report(2, [line_at(1, "x = 1", 1)]).save_json("p.json")
    Path("notes.txt").write_text("mine")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
