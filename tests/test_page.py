"""The report's page, in a real browser."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from fitgap.data.leaks import Copies
from fitgap.data.partition import Partition
from fitgap.reporting.figures.style import distinct
from fitgap.reporting.report import write_report
from projects import run_stages
from support import REPOSITORY, browser_page, fashion, printed_pages, train, write_folder

QUESTIONS = [
    "Which model, and what may I claim?",
    "Can I trust that?",
    "Does it overfit, and what did decay do?",
    "What helps?",
    "Where does it fail?",
]
SUMS = '=SUM(1,"é")<b>'


def test_long_names_that_differ_stay_apart():
    names = ["Potato___Early_blight", "Potato___Late_blight", "cat"]
    assert distinct(names, 14) == names
    assert len(set(distinct([f"{'a' * 40}{at}{'b' * 40}" for at in "xy"], 14))) == 2


@pytest.mark.slow
def test_the_questions_come_in_order_and_labels_can_be_corrected_on_the_page():
    dataset = fashion(("trouser", "bag", "sandal"), train=240, test=60, size=12)
    labels = np.where(np.arange(300) % 7 == 0, (dataset.labels + 1) % 3, dataset.labels)
    named = dataclasses.replace(dataset, labels=labels, classes=[SUMS, "bag", "sandal"])
    write_folder(named, Path("photos"))
    known = min(Path("photos").glob("train/bag/*")).relative_to("photos")
    Path("corrections.csv").write_text(f"path,label\n{known},bag\n")
    studies = {"a": {"sweep": {"weight_decay": [1e-3, 0.3]}}}
    sections = {"data": {"source": "photos", "corrections": "corrections.csv"}, "studies": studies}
    run_stages(tracked=False, rendered=True, **sections)
    earlier = Partition.load().dataset.decided
    alone = Path("reports/report.html").rename("alone.html").resolve()

    with browser_page() as page:
        errors = []
        page.on("pageerror", errors.append)
        page.goto(alone.as_uri())
        assert page.locator("main h2").all_inner_texts() == QUESTIONS
        assert 2 <= printed_pages(page) <= 6
        assert all(page.locator("figure:not([data-path]) figcaption").all_text_contents())

        shown = page.locator("#mistakes figure:visible")
        assert shown.first.locator("img").bounding_box()["width"] >= 180
        page.select_option("#mistakes .filter", SUMS)
        assert set(shown.evaluate_all("all => all.map(one => one.dataset.label)")) == {SUMS}
        assert shown.count() == page.locator("#mistakes figure code", has_text=SUMS).count()

        photos = page.locator("#doubtful figure")
        facts = photos.evaluate_all("all => all.map(one => ({...one.dataset}))")
        assert not earlier.keys() & {one["path"] for one in facts}
        for at, choice in enumerate(("Change to " + facts[0]["said"], "Drop this image")):
            photos.nth(at).locator("select").select_option(label=choice)
        photos.nth(2).locator("select").select_option(label="Keep " + facts[2]["label"])
        with page.expect_download() as saving:
            page.get_by_role("button", name="Save corrections.csv").click()
        saving.value.save_as("corrections.csv")

        page.get_by_role("link", name="a", exact=True).click()
        page.get_by_role("columnheader", name="weight norm").wait_for()
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 690, "height": 1000})
        widths = page.locator("table").evaluate_all("all => all.map(one => one.offsetWidth)")
        assert max(widths) <= 690
        assert errors == []

        plain = page.context.browser.new_context(java_script_enabled=False).new_page()
        plain.goto(alone.as_uri())
        assert facts[0]["path"] in plain.locator("main").inner_text()
        assert plain.locator("select:visible, button:visible").count() == 0

    run_stages(tracked=False, **sections)
    decided = {facts[0]["path"]: facts[0]["said"], facts[1]["path"]: ""}
    decided |= {facts[2]["path"]: facts[2]["label"]}
    assert Partition.load().dataset.decided == earlier | decided


@pytest.mark.slow
def test_a_thousand_classes_make_a_page_of_under_ten_megabytes():
    random, dataset = np.random.default_rng(0), fashion(None, 3000, 1000, size=4)
    many = dataclasses.replace(
        dataset,
        # Noise is the dearest picture to store.
        inputs=random.integers(256, size=(4000, 80, 80, 3), dtype=np.uint8),
        labels=np.arange(4000) % 1000,
        classes=[f"a species with a long name, number {at}" for at in range(1000)],
    )
    view = train(many, input_size=4, epochs=1, batch_size=500, sweep={"weight_decay": [0, 0.1]})
    write_report(Path("out"), [view.stored], Copies(many, np.empty((0, 2), np.uint64)), view.splits)
    page = Path("out/report.html").read_bytes()
    assert page.count(b"data-path=") > 96
    assert len(page) < 10_000_000


def test_every_figure_of_the_committed_report_has_a_caption_with_its_numbers():
    text = (REPOSITORY / "reports/README.md").read_text()
    captions = re.findall(r"(?m)^!\[.*\.svg\)\n\n(.*)", text)
    assert len(captions) == text.count(".svg)") > 20
    assert [one for one in captions if not re.search(r"\d", one)] == []
