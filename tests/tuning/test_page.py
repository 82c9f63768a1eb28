import json
import re
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from rerank.report.comparison import METRICS
from rerank.settings import SETTING_DESCRIPTIONS
from rerank.tuning.choice import VERDICTS
from tests.cases import make_held_out
from tests.report.browser import DESKTOP, NASTY, PHONE, browser, check_layout, visit

__all__ = ["browser", "visit"]


def read_table(page, heading):
    """Return the first table that has this heading, as a dict for each row."""
    table = page.locator(f"table:has(th:text-is('{heading}'))").first
    header, *rows = table.evaluate(
        "t => [...t.rows].map((r) => [...r.cells].map((c) => c.textContent))"
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def parse_percent(text):
    return float(text.rstrip("%")) / 100


@pytest.mark.usefixtures("sparse_grid")
def test_page_command_reproduces_the_chosen_row(visit, tmp_path, monkeypatch, candidates, segments):
    monkeypatch.chdir(tmp_path)
    candidates.to_csv("my films.csv", index=False)
    segments.to_frame("taste").assign(odd=segments.index % 2).to_csv("users.csv")
    make_held_out(candidates).to_csv("later.csv", index=False)
    candidates[["user_id", "item_id"]][::9].to_csv("seen.csv", index=False)
    line = (
        "tune 'my films.csv' --segments users.csv --segment-col taste --segment-col odd --n 6 "
        "--depth 15 --max-user-loss 0.07 --keep 1 --keep 2 --slots 3,5 --exclude seen.csv "
        "--held-out later.csv --good-rating 2 --max-ndcg-drop 0.2 --json --report page.html"
    )
    point = json.loads(CliRunner().invoke(main, shlex.split(line)).stdout)["point"]
    page = visit(tmp_path / "page.html")
    assert page.title().startswith("Tuning report: my films.csv")
    command = shlex.split(page.locator("pre").first.inner_text())
    ran = json.loads(CliRunner().invoke(main, [*command[1:], "--json"]).stdout)
    assert ran["total_after"] == pytest.approx(point["total_diversity"], rel=1e-12)
    shown = {row["Setting"]: row["Value"] for row in read_table(page, "Setting")}
    assert list(shown) == list(SETTING_DESCRIPTIONS)
    given = {"n": "6", "depth": "15", "max_user_loss": "0.07", "slots": "3,5"}
    assert (given | {"max_segment_loss": f"{point['loss']:g}"}).items() <= shown.items()


@pytest.mark.usefixtures("sparse_grid")
def test_each_variant_has_the_figures_that_its_command_prints(
    visit, tmp_path, monkeypatch, candidates, segments
):
    monkeypatch.chdir(tmp_path)
    candidates.to_csv("candidates.csv", index=False)
    segments.to_csv("segments.csv")
    make_held_out(candidates).to_csv("later.csv", index=False)
    line = "tune candidates.csv --segments segments.csv --held-out later.csv --max-ndcg-drop 0.2"
    texts = []
    for flags in ("--q 0 --q 2 --head-weight 0.5", "--q 2 --q 0 --head-weight 0.5"):
        CliRunner().invoke(main, f"{line} {flags} --report page.html", catch_exceptions=False)
        page = visit(tmp_path / "page.html")
        texts.append(page.text_content("main"))
    assert texts[0] == texts[1]

    rows = read_table(page, "Best of each variant")
    assert [row["Best of each variant"] for row in rows] == ["q=0", "q=2"]
    tiles = page.locator(".key .value").all_inner_texts()
    chosen_name = page.locator("tr.highlighted > :first-child").first.inner_text()
    assert chosen_name in ("q=0", "q=2")
    for row in rows:
        name = row["Best of each variant"]
        selector = "pre" if name == chosen_name else f"details:has-text('Command for {name}') pre"
        command = page.locator(selector).first.text_content()
        printed = CliRunner().invoke(main, shlex.split(command)[1:]).stdout
        per_impression, discounted, total = (
            re.search(rf"^{METRICS[metric].label} .* (\S+%)$", printed, re.MULTILINE)[1]
            for metric in ("per_impression", "per_impression_discounted", "total_diversity")
        )
        assert (row["per impression"], row["total"]) == (per_impression, total)
        if name == chosen_name:
            assert tiles[:3] == [per_impression, discounted, total]
            assert f"{per_impression}, total diversity {total}" in page.inner_text(".verdict > p")


def test_chosen_row_is_highlighted(visit, tmp_path, tuned):
    tuned.report(tmp_path / "page.html")
    cells = visit(tmp_path / "page.html").locator("tr.highlighted > :first-child")
    assert set(cells.all_text_contents()) == {f"{tuned.settings.loss:g}"}
    assert int(cells.first.evaluate("cell => getComputedStyle(cell).fontWeight")) >= 600


def test_chart_shows_the_range_around_the_limit(tuned):
    curve = tuned.curve.copy()
    curve.loc[curve.index[-1], ["choosing_bound", "ndcg_drop"]] = 0.3
    layout = replace(tuned, curve=curve).figure().layout
    low, high = layout.yaxis3.range
    assert -0.075 < low < -0.025 < 0 < high < 0.025
    assert layout.xaxis3.type == "log"


def test_print_has_every_row_and_the_command(visit, tmp_path, tuned):
    tuned.report(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    rows = page.locator("table:has(th:text-is('test nDCG')) tbody tr:visible")
    assert rows.count() == len(tuned.curve) > 10
    assert page.locator("pre:visible").all_inner_texts() == [
        f"{tuned.summary.command} -o lists.csv",
        tuned.summary.python_call,
    ]


def test_losses_stay_visible_when_a_table_scrolls_on_a_phone(visit, tmp_path, tuned):
    tuned.report(tmp_path / "page.html")
    box = visit(tmp_path / "page.html", PHONE).locator(".scroll:has(th:text-is('worst case'))")
    label = box.locator("tr.highlighted > :first-child")
    left_edge = label.bounding_box()["x"]
    assert box.evaluate("box => { box.scrollLeft = 1000; return box.scrollLeft; }") > 20
    assert label.bounding_box()["x"] == pytest.approx(left_edge, abs=1)


def test_notebook_display_has_the_table_and_the_chart(visit, tmp_path, tuned):
    html = f"<meta charset=utf-8><body data-ready>{tuned._repr_html_()}"
    (tmp_path / "cell.html").write_text(html, encoding="utf-8")
    page = visit(tmp_path / "cell.html")
    assert "CHOSEN" in page.inner_text("tr.highlighted")
    assert f"Chosen: loss={tuned.settings.loss:g}" in page.text_content("svg")


def test_each_verdict_is_consistent_with_its_row(visit, tmp_path, tuned):
    tuned.report(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    rows = read_table(page, "worst case")
    assert [row["verdict"].lower() for row in rows] == tuned.curve.verdict.tolist()
    for row in rows:
        if row["verdict"] != "CHOSEN":
            assert VERDICTS[row["verdict"]] in page.inner_text("main")
        over = "over" in row["verdict"]
        assert (
            parse_percent(row["worst case"]) < -0.025
            if over
            else parse_percent(row["worst case"]) >= -0.025
        )


def test_ndcg_drop_is_displayed_as_a_negative_change(visit, tmp_path, tuned):
    tuned.report(tmp_path / "page.html")
    page, drop = visit(tmp_path / "page.html"), tuned.summary.point["ndcg_drop"]
    assert drop > 0.005
    change_text = f"-{drop:.1%}"
    assert change_text in page.inner_text(".verdict > p")
    assert change_text in page.locator(".key .value").all_inner_texts()
    assert [
        row["test nDCG"] for row in read_table(page, "test nDCG") if row["verdict"] == "CHOSEN"
    ] == [change_text]
    assert [
        change_text in row["Chosen"]
        for row in read_table(page, "Chosen")
        if row[""] == "Accuracy (nDCG)"
    ] == [True]
    assert -drop in next(trace.y for trace in tuned.figure().data if "test users" in trace.name)


@pytest.mark.usefixtures("sparse_grid")
@pytest.mark.parametrize(("limit", "width"), [(0.3, PHONE), (0, DESKTOP)])
def test_page_fits_the_viewport_and_escapes_labels(
    visit, tmp_path, candidates, segments, limit, width
):
    named = segments.map(lambda segment: f"<b>{segment}</b>").rename(NASTY).reset_index()
    held_out = candidates.groupby("user_id").head(10)
    rerank.tune(candidates, named, held_out, max_ndcg_drop=limit, keep=[2, 4]).report(
        tmp_path / "page.html"
    )
    page = visit(tmp_path / "page.html", width)
    check_layout(page)
    assert NASTY in page.inner_text("main")
    assert page.locator("main b").count() == 0
    headline = page.inner_text(".verdict > p")
    assert headline.startswith("Use loss=" if limit else "No setting is safely")
    assert len(headline) < 140
