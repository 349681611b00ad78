import os
import shutil

import pytest
from chromium import browser_tab
from report_folders import language_tables, speech_tables, write_run

from quantlab.runs.reports.report import write_report

MARKUP = (
    """"'></title></pre></svg><script>window.ran=1</script>"""
    "<img/src=probe.png onerror=window.ran=1>{{7*7}}&amp;"
)
SHOWN = "document.querySelectorAll('details').forEach(d => d.open = true); document.body.innerText"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with browser_tab(program, tmp_path_factory.mktemp("profile")) as tab:
        # The page's own policy would hide a failure to escape.
        tab.call("Page.setBypassCSP", enabled=True)
        yield tab


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    tables = language_tables(name="a_long_name_" * 9, warnings="few rows")
    return write_report(write_run(tmp_path_factory.mktemp("run"), tables))


def test_the_page_stands_alone_and_opens_on_the_verdict(tab, page):
    assert tab.open(page) == [page.as_uri()]
    verdict = tab.evaluate("document.querySelector('section').innerText")
    assert verdict.startswith("Verdict")
    assert all(fact in verdict for fact in ("+5.00%", "+2.50 to +10.00", "few rows"))
    assert tab.evaluate("document.querySelector('.alert').getBoundingClientRect().bottom") < 800
    assert tab.evaluate("[...document.links].every(a => document.querySelector(a.hash))")


@pytest.mark.parametrize("width", [360, 1200])
def test_charts_are_drawn_and_fit_the_screen(tab, page, width):
    tab.open(page, width)
    tab.evaluate(SHOWN)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    charts = tab.evaluate("""[...document.querySelectorAll('figure')].map(figure => {
        const outer = figure.getBoundingClientRect(), plot = figure.querySelector('.plot');
        const marks = [...plot.querySelectorAll('path, circle, rect')];
        const inside = [...marks, ...plot.querySelectorAll('text')]
            .map(part => part.getBoundingClientRect())
            .every(box => box.width > 0 && box.left >= outer.left && box.right <= outer.right);
        return [marks.length > 1, inside, plot.getAttribute('aria-label').length > 0];
    })""")
    assert charts == [[True, True, True]] * 6


def test_the_page_is_dark_on_a_dark_screen_but_not_on_paper(tab, page):
    def ground(**how):
        tab.open(page, **how)
        return tab.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    assert ground(scheme="dark") < 50
    assert ground(scheme="light") == ground(scheme="dark", media="print") == 255


def test_hovering_over_a_bar_names_its_site(tab, page):
    tab.open(page)
    tips = tab.evaluate("""[...document.querySelector('#layers .plot').querySelectorAll('rect')]
        .map(bar => {
            bar.scrollIntoView();
            const box = bar.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        }).map(hit => hit.querySelector(':scope > title').textContent)""")
    assert sorted(tips) == [f"{'a_long_name_' * 9}: 8.00, int8", "up: 4.00, int4"]


def test_nothing_runs_off_a_printed_page(tab, page):
    tab.open(page, width=700, media="print")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 700


def test_the_browser_would_notice_markup(tab, tmp_path):
    (tmp_path / "raw.html").write_text(MARKUP)
    assert (tmp_path / "probe.png").as_uri() in tab.open(tmp_path / "raw.html")
    assert tab.evaluate("window.ran") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "places"), [("language", 6), ("speech", 3), ("sweep", 4)])
def test_names_and_transcripts_stay_text(tab, tmp_path, kind, places):
    tables = language_tables(name=MARKUP, model=MARKUP, warnings=MARKUP, data=MARKUP)
    tables["results"][-1]["variant"] = tables["layers"][0]["scheme"] = MARKUP
    if kind == "speech":
        tables = speech_tables(name=MARKUP, heard=MARKUP)
    if kind == "sweep":
        tables["results"] = [
            {"run": MARKUP + name, MARKUP: MARKUP} | row
            for name in "ab"
            for row in tables["results"]
        ]
    (tmp_path / "recipe.yaml").write_text(f"model: {MARKUP}")
    page = write_report(write_run(tmp_path, tables))
    assert tab.open(page) == [page.as_uri()]
    assert tab.evaluate("window.ran") is None
    assert tab.evaluate("document.querySelectorAll('script, img, [onerror]').length") == 0
    assert tab.evaluate(SHOWN).count(MARKUP) >= places
