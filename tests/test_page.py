"""The report's page: its size, and its behaviour in a real browser."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fitgap.data.partition import Partition
from fitgap.reporting.figures.style import shorten_distinct
from fitgap.utils.formatting import percent
from projects import analyse_together, read_csv, run_stages, write_report
from support import browser_page, fashion, printed_pages, train, write_folder

QUESTIONS = [
    "What was found?",
    "Can I trust that?",
    "Does it overfit, and what did decay do?",
    "Where does it fail?",
]
# A class name that a spreadsheet would run, and a browser would take for markup.
FORMULA_CLASS = '=SUM(1,"é")<b>'


def test_long_names_that_differ_stay_apart():
    names = ["Potato___Early_blight", "Potato___Late_blight", "cat"]
    assert shorten_distinct(names, 14) == names
    differ_in_the_middle = [f"{'a' * 40}{letter}{'b' * 40}" for letter in "xy"]
    assert len(set(shorten_distinct(differ_in_the_middle, 14))) == 2


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project of two classes with some wrong labels, and one correction made earlier."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("page")
        patch.chdir(folder)
        patch.setenv("FITGAP_CACHE", str(folder / "cache"))
        dataset = fashion(("trouser", "bag"), train=240, test=60, size=12)
        labels = np.where(np.arange(300) % 7 == 0, 1 - dataset.labels, dataset.labels)
        write_folder(
            replace(dataset, labels=labels, classes=[FORMULA_CLASS, "bag"]), Path("photos")
        )
        confirmed = min(Path("photos").glob("train/bag/*")).relative_to("photos")
        Path("corrections.csv").write_text(f"path,label\n{confirmed},bag\n")
        data = {"source": "photos", "corrections": "corrections.csv", "positive": "bag"}
        studies = {"a": {"sweep": {"weight_decay": [1e-3, 0.3]}}}
        project = run_stages(tracked=False, rendered=True, data=data, studies=studies)
        # The page needs no other file.
        Path("reports/report.html").rename("alone.html")
        return project


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page.context.browser


@pytest.fixture
def page(browser, project):
    """The report on a laptop's screen, in a browser that remembers nothing yet."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page = context.new_page()
    script_errors = []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.goto((project.root / "alone.html").as_uri())
    yield page
    context.close()
    assert script_errors == []


def list_menus(page):
    """Return what each doubtful label's menu shows, by the image's path."""
    script = """figures => Object.fromEntries(figures.map(
        f => [f.dataset.path, f.querySelector("select").selectedOptions[0].text]))"""
    return page.locator("#doubtful figure").evaluate_all(script)


def save_corrections(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections.csv").click()
    download.value.save_as("corrections.csv")
    return {row["path"]: row["label"] for row in read_csv("corrections.csv")}


@pytest.mark.slow
def test_the_first_screen_gives_the_misses_the_false_alarms_and_the_threshold(page, project):
    assert page.locator("main h2").all_inner_texts() == QUESTIONS
    metrics = project.metrics()["a"]
    table = page.locator(".verdict table")
    box = table.bounding_box()
    assert box["y"] + box["height"] < 800
    assert "Missed: bag" in table.inner_text()
    cells = table.locator("td.number").all_inner_texts()
    own_missed, own_alarms, _, missed, alarms, false_share = cells
    assert false_share.startswith(percent(1 - metrics["threshold_precision"]))
    assert own_missed.startswith(percent(1 - metrics["sensitivity"]))
    assert own_alarms.startswith(percent(1 - metrics["specificity"]))
    assert missed.startswith(percent(1 - metrics["threshold_recall"]))
    assert alarms.startswith(percent(metrics["threshold_false_alarms"]))
    threshold = float(re.search(r"threshold of ([\d.]+)", table.inner_text())[1])
    assert threshold == pytest.approx(metrics["threshold"], rel=0.01)
    # The table of classes gives the same two quantities, and so the same text.
    assert {own_missed, own_alarms} <= set(page.locator("#failures ~ div td").all_inner_texts())


@pytest.mark.slow
def test_decisions_survive_back_and_reload_and_the_file_holds_what_the_page_shows(page, project):
    earlier = {row["path"]: row["label"] for row in read_csv(project.root / "corrections.csv")}
    doubtful = page.locator("#doubtful figure")
    photos = doubtful.evaluate_all("figures => figures.map(f => ({...f.dataset}))")
    assert not earlier.keys() & {photo["path"] for photo in photos}
    changed, dropped, kept, withdrawn = photos[:4]

    def decide(photo, choice):
        doubtful.nth(photos.index(photo)).locator("select").select_option(label=choice)

    decide(changed, f"Change to {changed['predicted']}")
    decide(withdrawn, "Drop this image")
    decide(dropped, "Drop this image")
    shown = list_menus(page)
    page.goto((project.root / "reports/figures/overview.png").as_uri())
    page.go_back()
    assert list_menus(page) == shown

    decide(kept, f"Keep {kept['label']}")
    decide(withdrawn, "Undecided")
    shown = list_menus(page)
    page.reload()
    assert list_menus(page) == shown
    assert page.locator("#decision-count").inner_text() == "3"
    assert page.locator(".decided").count() == 3

    # fitgap reads from the saved file just what was decided, in a copy of the project.
    shutil.copytree(project.root, Path.cwd(), dirs_exist_ok=True)
    save_corrections(page)
    run_stages(tracked=False)
    assert Partition.load().dataset.corrections == earlier | {
        changed["path"]: changed["predicted"],
        dropped["path"]: "",
        kept["path"]: kept["label"],
    }


@pytest.mark.slow
def test_a_browser_that_cannot_store_decisions_asks_before_it_loses_them(page):
    page.evaluate("Storage.prototype.setItem = () => { throw new Error('full'); }; null")
    menu = page.locator("#doubtful figure select").first
    menu.select_option(label="Drop this image")
    asks = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert page.evaluate(asks)
    assert save_corrections(page)[next(iter(list_menus(page)))] == ""
    assert not page.evaluate(asks)


@pytest.mark.slow
def test_printing_includes_the_folds_with_or_without_the_script(page, browser):
    folded = printed_pages(page)
    assert page.locator("details[open]").count() == 0
    without_script = browser.new_context(java_script_enabled=False).new_page()
    without_script.goto(page.url)
    assert without_script.locator("select:visible, button:visible").count() == 0

    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert folded == printed_pages(page) == printed_pages(without_script)
    without_script.context.close()

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 690, "height": 1000})
    widths = page.locator("table").evaluate_all("tables => tables.map(t => t.offsetWidth)")
    assert max(widths) <= 690
    # The folds do take pages, so the counts above could have differed.
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.remove())")
    assert printed_pages(page) < folded


@pytest.mark.slow
def test_links_filters_and_menus_show_what_they_point_to(page):
    for _ in range(2):
        page.get_by_role("link", name="a", exact=True).click()
        assert page.get_by_role("columnheader", name="weight norm").is_visible()
        page.locator("#study-a > summary").click()

    mistakes = page.locator("#mistakes figure:visible")
    assert mistakes.first.locator("img").bounding_box()["width"] >= 180
    page.select_option("#mistakes .filter", FORMULA_CLASS)
    shown_labels = mistakes.evaluate_all("figures => figures.map(f => f.dataset.label)")
    assert set(shown_labels) == {FORMULA_CLASS}
    assert mistakes.count() == page.locator("#mistakes figure code", has_text=FORMULA_CLASS).count()

    # A menu that lies under the sticky controls comes out when it gets the focus.
    menu = page.locator("#doubtful figure select").first
    menu.evaluate("menu => scrollBy(0, menu.getBoundingClientRect().top - 5)")
    menu.focus()
    controls = page.locator("#doubtful .controls").bounding_box()
    assert menu.bounding_box()["y"] >= controls["y"] + controls["height"]


@pytest.mark.slow
def test_a_thousand_classes_make_a_page_of_under_ten_megabytes():
    dataset = replace(
        fashion(None, 3000, 1000, size=4),
        # Noise compresses the worst.
        inputs=np.random.default_rng(0).integers(256, size=(4000, 80, 80, 3), dtype=np.uint8),
        labels=np.arange(4000) % 1000,
        classes=[f"a species with a long name, number {label}" for label in range(1000)],
    )
    sweep = {"weight_decay": [0, 0.1]}
    analysis = train(dataset, input_size=4, epochs=1, batch_size=500, sweep=sweep)
    page = (write_report(analyse_together(analysis)) / "report.html").read_bytes()
    assert page.count(b"data-path=") > 96
    assert len(page) < 10_000_000
