import csv
import dataclasses
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fitgap.data.leaks import Copies
from fitgap.errors import UserError
from fitgap.reporting import comparison, figures, notes, tables, verdict
from fitgap.reporting.closing import print_results
from fitgap.reporting.figures import style
from fitgap.reporting.report import write_report
from fitgap.results import StudyResults
from fitgap.utils import escaping
from fitgap.utils.escaping import markdown_text
from projects import unrendered
from support import browser_page, fashion, generated, train

AWKWARD = ["<b>$x_1$ & $", "=1+1|*é*", "猫 [a](b)"]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def report(*views):
    folder = Path("reports").resolve()
    write_report(
        folder, [view.stored for view in views], Copies.found_in(views[0].dataset), views[0].splits
    )
    return folder


def rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def plates(view):
    with style.house_style():
        return {plate.name: plate.figure for _, plate in figures.study_figures(view)}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("awkward"))
        names = [f"train/@<i>${row}_$.png" for row in range(600)]
        dataset = dataclasses.replace(
            fashion(), classes=AWKWARD, names=names, title="<script>a</script>"
        )
        sweep = {"weight_decay": [0, 0.01, 1e30]}
        lost = train(dataset, name="lost", epochs=2, weight_decay=1e30)
        return report(train(dataset, name="a_b", epochs=3, sweep=sweep), lost)


def test_the_tables_hold_the_promised_columns_and_agree(awkward):
    trials = rows(awkward / "trials.csv")
    assert list(trials[0])[:17] == [
        *(
            "study",
            "setting",
            "trial",
            "role",
            "fold",
            "seed",
            "status",
            "selected",
            "weight_decay",
        ),
        *("train_error", "validation_error", "test_error", "train_loss", "validation_loss"),
        *("test_loss", "objective", "weight_norm"),
    ]
    lost = [(row["selected"], row["test_error"]) for row in trials if row["status"] == "diverged"]
    assert lost == [("False", "")] * 2
    (chosen,) = (row for row in trials if row["selected"] == "True")
    metrics = json.loads((awkward / "metrics.json").read_text())
    assert set(metrics["lost"].values()) == {None}
    for name in ("weight_decay", "train_error", "validation_error", "test_error", "gap"):
        assert metrics["a_b"][name] == pytest.approx(float(chosen[name]))
    assert (
        metrics["a_b"]["test_error_low"]
        < float(chosen["test_error"])
        < metrics["a_b"]["test_error_high"]
    )
    assert sum(int(row["mistakes"]) for row in rows(awkward / "classes.csv")) == round(
        200 * float(chosen["test_error"])
    )


def test_the_closing_table_copes_with_a_study_that_has_no_model(awkward, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    print_results(awkward)
    assert re.search(r"lost .* No model: training diverged", capsys.readouterr().out)


def test_names_stay_text_in_markdown_figures_and_spreadsheets(awkward):
    rendered = MARKDOWN.render((awkward / "README.md").read_text())
    page = ElementTree.fromstring(f"<page>{rendered}</page>")
    assert set(AWKWARD) <= {cell.text for cell in page.iter("td")}
    assert "<script>a</script>" in page.find("h1").text
    links = [image.get("src") for image in page.iter("img")]
    assert len(links) >= 10
    assert all((awkward / link).is_file() for link in links)
    assert all((awkward / link).with_suffix(".png").is_file() for link in links if "svg" in link)

    def words(name):
        return {
            element.text for element in ElementTree.parse(awkward / "figures/a_b" / name).iter()
        }

    assert set(AWKWARD) <= words("confusion.svg")
    worst = rows(awkward / "mistakes.csv")[0]["image"]
    assert any((cell.text or "").endswith(worst) for cell in page.iter("td"))
    assert [row["class"] for row in rows(awkward / "classes.csv")] == [
        AWKWARD[0],
        "'=1+1|*é*",
        AWKWARD[2],
    ]


@given(st.text("ab_*`[]()<>&;|\\$#!~:/. é1", min_size=1))
def test_any_text_survives_a_markdown_table(text):
    table = MARKDOWN.render(f"| name |\n| --- |\n| {markdown_text(text)} |")
    assert (ElementTree.fromstring(table).find(".//td").text or "") == " ".join(text.split())


def test_a_carriage_return_in_a_name_starts_no_row():
    escaping.write_csv(Path("a.csv"), ["path"], [{"path": "a\r=1+1.png"}, {"path": "b"}])
    assert Path("a.csv").read_bytes() == b'path\n"a\r=1+1.png"\nb\n'


def test_too_few_images_keep_their_advice_where_cures_were_tried(monkeypatch):
    monkeypatch.setattr("fitgap.training.cures.CURES", {})
    monkeypatch.setattr(style.CaptionedFigure, "save", unrendered)
    folder = report(train(fashion(train=30, test=30), cures=True))
    for name in ("report.html", "README.md"):
        text = (folder / name).read_text()
        assert "Too few validation images" in text
        assert re.search(r"Validate on every image \(untried\).{0,60}folds: 5", text)


@pytest.mark.slow
def test_the_page_works_offline_on_a_phone_and_leads_with_the_verdict(awkward):
    alone = Path("alone.html").resolve()
    alone.write_bytes((awkward / "report.html").read_bytes())
    with browser_page(width=375) as page:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(alone.as_uri())
        assert [url for url in asked if not url.startswith("data:")] == [alone.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
            == page.locator("img").count()
            >= 10
        )
        assert page.locator("script").count() == 2
        assert page.locator("main i").count() == 0
        assert set(AWKWARD) <= set(page.locator("td").all_inner_texts())
        card = page.locator(".verdict").first
        assert re.search(
            r"(?s)Use\s+weight_decay .*Claim\s+[\d.]+% test error.*95% interval", card.inner_text()
        )
        assert card.bounding_box()["y"] < 200


def test_the_decay_figure_draws_the_tables_numbers_with_zero_and_the_noise_floor():
    view = train(fashion(), epochs=2, label_noise=0.2, sweep={"weight_decay": [0.1, 0, 1e-3]})
    (axes,) = plates(view)["error-by-decay"].axes
    lines = {line.get_label(): line for line in axes.lines}
    ordered = sorted(view.stored.results, key=lambda result: result.recipe.weight_decay)
    for label, measure in (("test", "test_error"), ("train, true labels", "train_error_clean")):
        assert list(lines[label].get_ydata()) == [result.measure(measure) for result in ordered]
    zero, weak, strong = lines["test"].get_xdata()
    assert zero < weak == -3 < strong == -1
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "0.001", "0.1"]
    assert {"chosen", "noise\nfloor"} <= {text.get_text() for text in axes.texts}


def test_a_loss_without_probabilities_gets_no_calibration():
    assert "calibration" not in plates(train(fashion(), loss="squared"))


def test_comparisons_say_what_was_and_was_not_measured():
    good, twin, bad = (
        train(fashion(), name=name, weight_decay=decay)
        for name, decay in (("good", 0.01), ("twin", 0.011), ("bad", 1e4))
    )
    alike, unlike, _ = verdict.between_studies([good, twin, bad])
    assert alike[2].startswith("no measurable difference")
    assert unlike[2].startswith("good is better by")
    alike, unlike, _ = comparison.rows([good, twin, bad])
    errors = (f"{one.metrics['validation_error']:.1%}" for one in (good, bad))
    assert unlike[:2] == ["good, bad", ", ".join(errors)]
    assert (alike[2][:13], unlike[2][:14]) == ("no measurable", "good is better")
    assert comparison.best([bad, good]) is good


def test_the_notes_say_what_is_assumed():
    plain = train(fashion(), optimizer="adamw", epochs=1)
    assert "decoupled" in " ".join(notes.method(plain))
    assert re.search(
        "200 test images are independent.*between seeds",
        " ".join(notes.assumptions(plain.dataset, plain.splits)),
    )
    mixed = train(fashion(size=4), sweep={"loss": ["logistic", "hinge"]})
    assert "optimizer exact or sgd" in notes.recipe(mixed)
    grouped = train(dataclasses.replace(fashion(), groups=np.arange(600, dtype=np.uint64) // 10))
    assert "come in 20 groups" in notes.assumptions(grouped.dataset, grouped.splits)[0]
    assert len(np.unique(grouped.test_mistakes().groups)) == 20
    assert "Bayes error 11.5%" in " ".join(
        notes.test_results(train(generated("gaussians"), dimensions=4))
    )


@pytest.mark.slow
def test_a_hundred_classes_and_two_hundred_trials_stay_legible():
    dataset = fashion(None, 2000, 500, size=6)
    labels = dataset.labels * 10 + np.arange(2500) % 10
    many = dataclasses.replace(dataset, labels=labels, classes=[f"kind {at}" for at in range(100)])
    sweep = {
        "weight_decay": np.logspace(-5, 0, 20).tolist(),
        "learning_rate": np.logspace(-3, -1, 10).tolist(),
    }
    view = train(many, epochs=1, batch_size=500, sweep=sweep)
    settings, drawn = tables.settings_table(view), plates(view)
    assert (len(settings.rows), len(settings.marked), len(tables.classes_table(view).rows)) == (
        20,
        1,
        20,
    )
    assert len(drawn) < 20
    assert max(len(axes.get_xticks()) for figure in drawn.values() for axes in figure.axes) <= 15
    assert len(tables.trial_rows([view])) == 200


def test_results_from_a_newer_fitgap_are_refused_by_name():
    folder = train(fashion()).delivered.folder.parent
    assert StudyResults.load(folder).results[0].status == "finished"
    path = folder / "study.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(UserError, match="format version 99, from a newer fitgap"):
        StudyResults.load(folder)
