"""The text, the JSON and the page."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest

from profiles import line_at, steady_report
from ridgeline.profiler import LineProfile, LineStats, Report

SAMPLE = Path(__file__).parents[1] / "samples/profile-1.json"
HOSTILE = 'x = "</script><img src=x onerror=alert(1)> &amp; $files \x1b[2J"'


@pytest.fixture
def report():
    lines = [
        LineStats("/app/<b>.py", 2, "f", HOSTILE, 10, 9_000_000, 9_000_000, 0, 0, 0),
        LineStats(
            "/app/<b>.py",
            9,
            "f",
            "  y = norm(x)",
            2,
            5_000,
            4_000,
            8_000_000,
            3_000,
            12_000_000,
            ("GroupNorm",),
        ),
        LineStats("/app/ünï\udcff.py", 1, "<module>", "z = 1", 100, 1_000, 1_000, 0, 0, 0),
    ]
    return Report(lines, 250_000, ["a <warning>"], {"/app/<b>.py": {1: "def f():", 2: HOSTILE}})


def test_the_text(report):
    text = report.dump_string()
    listing, hottest = text.split("Hottest lines")
    assert re.search(r"\n +1 +def f\(\):\n +2 +10 +9.000 +9.000 +x = .*\n +\.\.\.\n +9 ", listing)
    assert re.findall(r"\S+\.py:\d", hottest) == ["<b>.py:9", "<b>.py:2", "ünï\\udcff.py:1"]
    assert re.search(
        r"8.000 +0.003 +12.000 .*norm\(x\)  <- ridgeline.accelerate .* GroupNorm", hottest
    )
    assert hottest.endswith("GPU time without a line: 0.250 ms\na <warning>")
    assert "\x1b" not in text


def test_json_keeps_everything(report, tmp_path):
    assert Report.load(report.save_json(tmp_path / "made.json")) == report
    with LineProfile() as profile:
        for _ in range(3):
            profile.step()
    assert Report.load(profile.save_json(str(tmp_path / "run.json"))) == profile.report()


def test_version_1_opens():
    report = Report.load(SAMPLE)
    assert report.lines == [
        LineStats(
            "/app/model.py",
            2,
            "forward",
            "    return norm(x)",
            3,
            50,
            40,
            700,
            60,
            900,
            ("GroupNorm",),
        )
    ]
    assert (report.gpu_ns_without_line, report.warnings) == (5, ["a warning"])
    assert report.sources == {"/app/model.py": {1: "def forward(x):", 2: "    return norm(x)"}}


def test_version_1_with_steps_opens():
    lines = [line_at(1, "import torch", 900), line_at(5, "x = load()", 80)]
    assert Report.load(SAMPLE.with_stem("profile-1-steps")) == steady_report(10, lines)


def test_a_page_stays_small_however_much_ran(tmp_path):
    lines = [line_at(7 * n, f"x{n} = {'<' * 9}{'y' * 90}", n) for n in range(1, 20_000)]
    report = steady_report(10, lines)
    layer = report.layers[-1]
    report.layers.extend(dataclasses.replace(layer, name=f"block.{n}") for n in range(5000))
    report.sources["/app/train.py"] = dict.fromkeys(range(140_000), "z" * 900)
    page = report.save_html(tmp_path / "page.html").read_text()
    assert len(page.encode()) < 2_000_000
    assert "x19999" in page
    assert "19,599 colder lines" in page


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:40], "cannot be read as a profile"),
        (lambda text: text.replace("700", "9" * 400), "gpu_ns is too large"),
        (lambda text: "[]", "is no dict"),
        (lambda text: "[" * 100_000, "cannot be read as a profile"),
        (lambda text: text.replace('"lines"', '"layers": [7], "lines"'), "layers is 7"),
        (lambda text: text.replace("ridgeline-profile", "other"), "format"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer Ridgeline"),
        (lambda text: text.replace('"hits": 3', '"hits": "<b>"'), "hits is '<b>'"),
        (lambda text: text.replace('"self_ns"', '"other"'), "'self_ns' is missing"),
    ],
)
def test_a_bad_file(tmp_path, edit, message):
    (tmp_path / "bad.json").write_text(edit(SAMPLE.read_text()))
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "bad.json")


@pytest.mark.parametrize(("size", "name"), [("1", "p.json"), ("4", "p.rank0.json")])
def test_the_rank_is_in_the_name_if_there_are_several(report, tmp_path, monkeypatch, size, name):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", size)
    assert report.save_json(tmp_path / "p.json") == tmp_path / name
    assert json.loads((tmp_path / name).read_text())["version"] == 1


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if (driver := shutil.which("chromedriver")) is None:
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_the_page_in_a_browser(report, tmp_path, browser):
    def select(selector):
        return browser.find_elements("css selector", selector)

    def column(number):
        return [cell.text for cell in select(f"#hottest td:nth-child({number})")]

    browser.get(report.save_html(tmp_path / "page.html").as_uri())
    assert column(2) == ["2", "10", "100"]
    hits = select("#hottest button")[1]
    hits.click()
    assert column(2) == ["100", "10", "2"]
    hits.click()
    assert column(2) == ["2", "10", "100"]

    select("#hottest a")[0].click()
    assert "y = norm(x) ridgeline.accelerate replaces GroupNorm" in select("tr:target")[0].text
    colours = [row.value_of_css_property("background-color") for row in select("tr[id]")]
    warm, hot, cold = (float(colour.split(",")[-1].strip(" )")) for colour in colours)
    assert hot > warm > cold

    assert HOSTILE.replace("\x1b", "\\x1b") in [code.text for code in select("code")]
    assert [note.text for note in select(".note")][-1] == "a <warning>"
    assert not select("img, b")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    steps = steady_report(10, [line_at(5, "x = load()", 80)])
    browser.get(steps.save_html(tmp_path / "steps.html").as_uri())
    data, forward = (piece.size["width"] for piece in select(".bar span"))
    assert forward / data == pytest.approx(3, rel=0.02)
    assert select("#findings li")[0].text == "25%\nThe loop waits <for> data. train.py:5"
    select("#findings a")[0].click()
    assert "x = load()" in select("tr:target")[0].text

    def tree():
        return [cell.text for cell in select("#layers td:first-child") if cell.is_displayed()]

    assert tree() == ["Net", "stem", "block", "act", "norm"]
    select("#layers th button")[2].click()
    assert tree() == ["Net", "block", "norm", "act", "stem"]
    select("#layers td button")[1].click()
    assert tree() == ["Net", "block", "stem"]
    assert not select("i")
    assert browser.get_log("browser") == []
