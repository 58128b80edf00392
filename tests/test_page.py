"""The report's page: its size, its captions, and its behaviour in a real browser."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fitgap.data.partition import Partition
from fitgap.reporting.figures.style import shorten_distinct
from projects import analyse_together, run_stages, write_report
from support import REPOSITORY, browser_page, fashion, printed_pages, train, write_folder

QUESTIONS = [
    "Which model, and what may I claim?",
    "Can I trust that?",
    "Does it overfit, and what did decay do?",
    "What helps?",
    "Where does it fail?",
]
# A class name that a spreadsheet would run, and a browser would take for markup.
FORMULA_CLASS = '=SUM(1,"é")<b>'


def test_long_names_that_differ_stay_apart():
    names = ["Potato___Early_blight", "Potato___Late_blight", "cat"]
    assert shorten_distinct(names, 14) == names
    differ_in_the_middle = [f"{'a' * 40}{letter}{'b' * 40}" for letter in "xy"]
    assert len(set(shorten_distinct(differ_in_the_middle, 14))) == 2


@pytest.mark.slow
def test_the_questions_come_in_order_and_labels_can_be_corrected_on_the_page():
    dataset = fashion(("trouser", "bag", "sandal"), train=240, test=60, size=12)
    labels = np.where(np.arange(300) % 7 == 0, (dataset.labels + 1) % 3, dataset.labels)
    dataset = replace(dataset, labels=labels, classes=[FORMULA_CLASS, "bag", "sandal"])
    write_folder(dataset, Path("photos"))
    confirmed = min(Path("photos").glob("train/bag/*")).relative_to("photos")
    Path("corrections.csv").write_text(f"path,label\n{confirmed},bag\n")
    studies = {"a": {"sweep": {"weight_decay": [1e-3, 0.3]}}}
    sections = {"data": {"source": "photos", "corrections": "corrections.csv"}, "studies": studies}
    run_stages(tracked=False, rendered=True, **sections)
    earlier_corrections = Partition.load().dataset.corrections
    url = Path("reports/report.html").rename("alone.html").resolve().as_uri()

    with browser_page() as page:
        script_errors = []
        page.on("pageerror", script_errors.append)
        page.goto(url)
        assert page.locator("main h2").all_inner_texts() == QUESTIONS
        assert 2 <= printed_pages(page) <= 6
        assert all(page.locator("figure:not([data-path]) figcaption").all_text_contents())

        # Filter the mistakes by class.
        mistakes = page.locator("#mistakes figure:visible")
        assert mistakes.first.locator("img").bounding_box()["width"] >= 180
        page.select_option("#mistakes .filter", FORMULA_CLASS)
        shown_labels = mistakes.evaluate_all("figures => figures.map(f => f.dataset.label)")
        assert set(shown_labels) == {FORMULA_CLASS}
        of_that_class = page.locator("#mistakes figure code", has_text=FORMULA_CLASS)
        assert mistakes.count() == of_that_class.count()

        # Change one doubtful label, drop an image, keep a label, and save the file.
        doubtful = page.locator("#doubtful figure")
        photos = doubtful.evaluate_all("figures => figures.map(f => ({...f.dataset}))")
        assert not earlier_corrections.keys() & {photo["path"] for photo in photos}
        changed, dropped, unchanged = photos[:3]
        choices = [
            f"Change to {changed['predicted']}",
            "Drop this image",
            f"Keep {unchanged['label']}",
        ]
        for index, choice in enumerate(choices):
            doubtful.nth(index).locator("select").select_option(label=choice)
        with page.expect_download() as download:
            page.get_by_role("button", name="Save corrections.csv").click()
        download.value.save_as("corrections.csv")

        # A study's link opens its section, whose tables fit on a printed page.
        page.get_by_role("link", name="a", exact=True).click()
        page.get_by_role("columnheader", name="weight norm").wait_for()
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 690, "height": 1000})
        widths = page.locator("table").evaluate_all("tables => tables.map(t => t.offsetWidth)")
        assert max(widths) <= 690
        assert script_errors == []

        without_script = page.context.browser.new_context(java_script_enabled=False).new_page()
        without_script.goto(url)
        assert changed["path"] in without_script.locator("main").inner_text()
        assert without_script.locator("select:visible, button:visible").count() == 0

    run_stages(tracked=False, **sections)
    new_corrections = {
        changed["path"]: changed["predicted"],
        dropped["path"]: "",
        unchanged["path"]: unchanged["label"],
    }
    assert Partition.load().dataset.corrections == earlier_corrections | new_corrections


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


def test_every_figure_of_the_committed_report_has_a_caption_with_its_numbers():
    text = (REPOSITORY / "reports/README.md").read_text()
    captions = re.findall(r"(?m)^!\[.*\.svg\)\n\n(.*)", text)
    assert len(captions) == text.count(".svg)") > 20
    assert [caption for caption in captions if not re.search(r"\d", caption)] == []
