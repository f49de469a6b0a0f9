"""The report's page, opened from disk in headless Chromium."""

import csv
import json
import shutil
from urllib.parse import unquote

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from avgaze.core.run_id import RunId
from avgaze.core.workspace import PACKAGE_DIRECTORY
from avgaze.filesystem.hashing import hash_file
from tests.support.reports import MARKUP_NAME, build_report
from tests.support.workspaces import (
    invoke_command,
    replace_text,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    """Chromium as `make test` installs it, or else Playwright's own build."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a standalone copy of the page.

    The test fails on any console message, dialog or network request.
    """
    contexts, browser_errors = [], []

    def open_page(workspace, **options):
        url = shutil.copy(workspace.get_report_path("index.html"), tmp_path / "sent.html").as_uri()
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)

        def record_request(request):
            if not request.url.startswith(("data:", url)):
                browser_errors.append(request.url)

        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda error: browser_errors.append(error.message))
        page.on("request", record_request)
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert browser_errors == []


@pytest.fixture
def page(reported_workspace, open_report):
    return open_report(reported_workspace)


def parse_number(text):
    return float(text.replace("\N{MINUS SIGN}", "-"))


@pytest.mark.parametrize("scripts", [True, False])
def test_score_links_to_its_source_files_and_digests(reported_workspace, open_report, scripts):
    page = open_report(reported_workspace, java_script_enabled=scripts)
    panel = page.locator(".trace:visible")
    expect(panel).to_have_count(0)
    page.locator("#scores .figure").first.click()
    expect(panel).to_contain_text("tiny / scene004")
    panel.locator("li", has_text="Runs").get_by_role("link").click()
    expect(panel).to_contain_text(
        hash_file(reported_workspace.get_run_directory(RunId("heard", 1)) / "model.safetensors")
    )
    panel.locator("li", has_text="Source files").get_by_role("link").click()
    for name in ("gaze.csv", "videos/scene001.mp4"):
        expect(panel).to_contain_text(
            f"{name} {hash_file(reported_workspace.get_raw_directory('tiny') / name)}"
        )
    panel.get_by_role("link", name="Close").click()
    expect(panel).to_have_count(0)


def test_page_has_valid_links_and_images(page):
    ids = page.eval_on_selector_all("[id]", "all => all.map(element => element.id)")
    links = page.eval_on_selector_all("a", "all => all.map(link => link.getAttribute('href'))")
    assert len(set(ids)) == len(ids)
    assert {unquote(link[1:]) for link in links if link.startswith("#")} <= set(ids)
    assert {link.split(":")[0] for link in links if link[0] != "#"} == {"http", "data"}
    widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
    assert set(widths) == {320}


def test_diagram_highlights_only_the_ancestors_of_a_score(page):
    page.locator("#scores tr", has_text="Centre").locator(".figure").first.click()
    page.locator(".trace:visible").get_by_role("link", name="Graph").click()
    page.mouse.move(0, 0)
    expect(page.locator(".box.highlighted title")).to_have_text(
        ["Source files: avad", "Shards: avad", "Runs: centre", "Scores: centre"]
    )
    expect(page.locator(".line.highlighted")).to_have_count(3)


def test_scores_match_the_table_and_the_linked_videos(reported_workspace, page):
    with reported_workspace.get_table_path("main", ".csv").open() as file:
        (row,) = (
            row
            for row in csv.DictReader(file)
            if [row[k] for k in ("kind", "experiment", "dataset", "metric")]
            == ["score", "sr", "tiny", "nss"]
        )
    cell = page.locator("#scores tr", has_text="Spectral").first.locator("td").last
    mean, low, _, high = cell.inner_text().split()
    expected = [float(row[key]) for key in ("mean", "low", "high")]
    assert list(map(parse_number, (mean, low, high))) == pytest.approx(expected, abs=5e-4)
    cell.get_by_role("link").click()
    averaged = list(map(parse_number, page.locator("td.highlighted").all_inner_texts()))
    assert len(averaged) == 2
    assert np.mean(averaged) == pytest.approx(expected[0], abs=5e-4)


def test_page_shows_published_rows_ablations_curves_and_quality_checks(reported_workspace, page):
    expect(page.locator(".published tr", has_text="Ning et al.")).to_contain_text("0.6262")
    expect(page.locator("#scores")).to_contain_text("not comparable")
    expect(page.locator("#scores h3").last).to_contain_text("Other experiments")
    sound = json.loads(
        (reported_workspace.get_run_directory(RunId("heard", 1)) / "evaluation.json").read_text()
    )["sound_checks"]
    muted = page.locator("#sound tr", has_text="muted").locator(".figure").first.inner_text()
    assert parse_number(muted) == pytest.approx(sound["muted"]["cc"]["mean"], abs=5e-4)
    expect(page.locator("#training polyline")).to_have_count(3)
    for check in json.loads(reported_workspace.get_quality_path("lab").read_text())["checks"]:
        expect(page.locator("#datasets")).to_contain_text(check["message"])


def test_page_names_a_test_video_excluded_as_a_duplicate(page):
    note = "elsewhere: excluded, because the run trained or validated on the same video content"
    note += ": lab/again = tiny/scene001"
    expect(page.locator("#scores")).to_contain_text(note)


def test_page_shows_the_best_and_worst_frames(reported_workspace, page):
    scores = pl.read_parquet(
        reported_workspace.get_run_directory(RunId("heard", 1)) / "scores.parquet"
    ).sort("cc")
    for index, row in ((0, scores.row(-1, named=True)), (1, scores.row(0, named=True))):
        caption = page.locator(".frames").nth(index).locator("figcaption").first
        expect(caption).to_contain_text(f"tiny / {row['video']}, frame {row['frame']},")
        assert parse_number(caption.inner_text().split()[1]) == pytest.approx(row["cc"], abs=5e-3)


def test_page_escapes_markup_in_names(page):
    page.locator("#scores tr", has_text="Spectral").first.locator(".figure").first.click()
    expect(page.locator(".trace:visible").get_by_text(f"lab / {MARKUP_NAME}")).to_be_visible()
    for text in ("<script>alert(2)</script>", "<i>Net</i>", "</p><script>alert(3)", "<a href="):
        expect(page.get_by_text(text).first).to_be_visible()
    expect(page.locator("script")).to_have_count(1)
    expect(page.locator("b, img[src=x], a[href*=invalid]")).to_have_count(0)


def test_page_marks_only_simulated_data(page):
    def get_simulated_flags(selector, text):
        parts = page.locator(selector).filter(has=page.locator("h3", has_text=text))
        return {"Simulated" in part.locator("h3").text_content() for part in parts.all()}

    assert "simulated" in page.title()
    expect(page.locator("nav")).to_contain_text("Simulated data")
    for selector in ("#sound .card", "#training .card", "#frames .card", ".trace"):
        assert get_simulated_flags(selector, "heard") == {True}
    assert (
        get_simulated_flags(".card, .trace", "tiny")
        == get_simulated_flags(".card, .trace", "elsewhere")
        == {True}
    )
    assert get_simulated_flags("#scores .card", "alert") == {True}
    assert (
        get_simulated_flags(".card, .trace", "avad")
        == get_simulated_flags(".card, .trace", "centre")
        == {False}
    )
    expect(page.locator(".box", has_text="tiny")).to_contain_text(["simulated"] * 2)


def test_page_fits_a_phone_screen(reported_workspace, open_report):
    page = open_report(reported_workspace, viewport={"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_report_warns_about_missing_results(editable_workspace, open_report):
    shutil.rmtree(editable_workspace.get_run_directory(RunId("sr", 1)))
    editable_workspace.get_quality_path("lab").unlink()
    (editable_workspace.get_run_directory(RunId("heard", 1)) / "extremes.parquet").unlink()
    shutil.rmtree(editable_workspace.get_shard_directory("avad"))
    printed = invoke_command(editable_workspace, "report")
    page = open_report(editable_workspace)
    for part in ("avgaze train sr --fold 1", "quality-lab", "ingest avad", "scores of centre"):
        assert part in printed
        expect(page.locator("header .warnings")).to_contain_text(part)
    expect(page.locator("#scores")).to_contain_text("<i>Net</i>")
    expect(page.locator("#frames")).to_contain_text("avgaze evaluate heard --fold 1")


def test_page_header_warns_about_a_failed_quality_check(editable_workspace, open_report):
    replace_text(editable_workspace.get_quality_path("lab"), '"passed"', '"failed"')
    build_report(editable_workspace)
    expect(open_report(editable_workspace).locator("main > header")).to_contain_text(
        "lab failed a quality check"
    )


def test_report_lists_commands_to_run_in_a_new_workspace(workspace, open_report):
    workspace.params_path.write_text(
        (PACKAGE_DIRECTORY / "config" / "presets" / "demo.yaml").read_text()
    )
    build_report(workspace)
    expect(open_report(workspace).locator(".warnings")).to_contain_text("avgaze ingest demo")
