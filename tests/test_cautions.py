"""Shortcuts, doubtful labels, the user's corrections, and the class to detect."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import special
from sklearn import metrics

from fitgap.analysis.doubts import doubts
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.data import sources
from fitgap.data.splitting import holdout_split
from fitgap.errors import UserError
from fitgap.reporting import shortcuts
from projects import run_stages
from support import fashion, read, save, scene, take, write_folder

EASY = ("trouser", "pullover", "sneaker")


def table(name):
    return list(csv.DictReader(Path("reports", name).read_text("utf-8-sig").splitlines()))


def cautions():
    return json.loads(Path("reports/summary.json").read_text())["cautions"]


def framed(image):
    pixels = np.array(image)
    pixels[0], pixels[-1] = 250, 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.parametrize(
    ("culprit", "change", "suffix"),
    [
        ("width and height", lambda image: image.resize((32, 40)), "png"),
        ("file format", lambda image: image, "bmp"),
        ("brightness", lambda image: image.point(lambda level: level + 60), "png"),
        ("border", framed, "png"),
        ("file size", lambda image: image.point(lambda level: level // 32 * 32 + 16), "png"),
    ],
)
def test_a_shortcut_is_named_only_if_it_follows_the_label(culprit, change, suffix, independent):
    for seed in range(160):
        changed = seed // 2 % 2 if independent else seed % 2
        image, ending = (change(scene(seed, 32)), suffix) if changed else (scene(seed, 32), "png")
        save(image, f"photos/{seed % 2}/{seed}.{ending}")
    dataset = read("photos")
    found = shortcuts.cautions(dataset, holdout_split(dataset, SplitConfig()))
    assert [culprit in one.text for one in found] == [True] * (not independent)


def simulated(noise, sureness=6, classes=5, count=2000):
    random = np.random.default_rng(0)
    scores = random.normal(size=(count, classes))
    scores[np.arange(count), random.integers(classes, size=count)] += sureness
    true = (special.softmax(scores, 1).cumsum(1) < random.random((count, 1))).sum(1)
    wrong = random.random(count) < noise
    labels = (true + wrong * random.integers(1, classes, count)) % classes
    # A model that was trained on wrong labels is too unsure.
    return doubts(scores / 2, labels, np.ones(count, bool)), wrong


def test_the_share_of_wrong_labels_is_estimated_and_they_are_flagged():
    found, wrong = simulated(0.1)
    assert found.doubt.sum() == pytest.approx(wrong.sum(), rel=0.1)
    assert metrics.roc_auc_score(wrong, found.doubt) > 0.98
    assert metrics.precision_score(wrong, found.flagged) > 0.8
    assert metrics.recall_score(wrong, found.flagged) > 0.8
    assert found.many


@pytest.mark.parametrize(("noise", "sureness"), [(0, 6), (0.01, 6), (0, 1), (0.5, 20)])
def test_clean_labels_or_a_weak_model_raise_no_alarm(noise, sureness):
    found, wrong = simulated(noise, sureness, classes=2)
    assert not found.many
    assert found.flagged.sum() <= 1.5 * wrong.sum() + 5


@pytest.fixture
def mislabelled():
    """Where each file now lies, with its true class."""
    write_folder(fashion(EASY, train=300, test=120, size=28), Path("photos"))
    moved = {}
    for number, path in enumerate(sorted(Path("photos").glob("*/*/*"))[::9]):
        other = EASY[(EASY.index(path.parent.name) + 1 + number % 2) % 3]
        now = path.rename(path.parents[1] / other / f"={path.name}")
        moved[now.relative_to("photos").as_posix()] = path.parent.name
    return moved


def run(**data):
    studies = {"weak": {"weight_decay": 1e4}, "a": {"weight_decay": 1}}
    return run_stages(tracked=False, data={"source": "photos"} | data, studies=studies).metrics()


def test_wrong_labels_are_listed_shown_and_corrected_without_touching_the_source(mislabelled):
    before = run()["a"]
    rows = table("labels.csv")
    assert len(rows) == 420
    assert [float(row["doubt"]) for row in rows] == sorted(
        (float(row["doubt"]) for row in rows), reverse=True
    )
    flagged = {row["path"]: row["suggested"] for row in rows if row["flagged"] == "True"}
    assert len(flagged.items() & mislabelled.items()) >= 0.8 * max(len(flagged), len(mislabelled))
    assert [one["kind"] for one in cautions()] == ["labels"]
    assert rows[0]["path"] in Path("reports/report.html").read_text()

    files = {path: path.read_bytes() for path in Path("photos").glob("*/*/*")}
    dropped = next(name for name in mislabelled if name.startswith("test"))
    decided = mislabelled | {dropped: ""}
    Path("fixed.csv").write_text("path,label\n" + "".join(f"{a},{b}\n" for a, b in decided.items()))
    after = run(corrections="fixed.csv")["a"]
    in_test = sum(name.startswith("test") for name in mislabelled)
    assert (after["corrected_test_labels"], after["dropped_test_images"]) == (in_test - 1, 1)
    assert after["claimed_error"] < 0.03
    assert after["error_without_corrections"] == pytest.approx(before["claimed_error"], abs=0.02)
    assert f"changed {in_test - 1} test labels and dropped 1" in cautions()[0]["text"]
    assert dropped not in {row["path"] for row in table("labels.csv")}
    assert files == {path: path.read_bytes() for path in Path("photos").glob("*/*/*")}


def test_shuffled_test_labels_change_no_choice_and_no_doubt_of_the_others(mislabelled):
    def outside_test():
        run()
        chosen = json.loads(Path("reports/verdicts.json").read_text())["studies"]["a"]["selected"]
        return chosen, [row for row in table("labels.csv") if row["side"] != "test"]

    before = outside_test()
    for number, path in enumerate(sorted(Path("photos/test").glob("*/*"))):
        path.rename(Path("photos/test", EASY[number % 3], path.name))
    assert outside_test() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\n", "row 1 should be a header with the columns path and label"),
        ("path,label\nb/9.png,a\n", r"row 2 names b/9\.png, which the source lacks"),
        ("path,label\ncat/0.png,dgo\n", r"row 2 has the label dgo, .* Did you mean dog\?$"),
        ("path,label\ncat/0.png,dog\ncat/0.png,\n", r"row 3 gives cat/0\.png another label"),
    ],
)
def test_a_faulty_correction_is_refused_by_its_row(text, message):
    for seed in range(4):
        save(scene(seed, 8), f"photos/{('cat', 'dog')[seed % 2]}/{seed}.png")
    Path("fixed.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read("photos", corrections="fixed.csv", exclude="*.gif")


def test_corrections_are_read_as_a_spreadsheet_saves_them_and_an_edit_is_noticed():
    for seed in range(4):
        save(scene(seed, 8), f"photos/{('=cat', 'dög')[seed % 2]}/{seed}.png")
    data = DataConfig(source="photos", corrections="fixed.csv")
    Path("fixed.csv").write_text("path,label\n")
    before = sources.fingerprint(data)
    Path("fixed.csv").write_text("Path;side;Label\r\n'=cat\\0.png;train;dög\r\n;;\r\n", "utf-8-sig")
    assert np.bincount(sources.read(data).labels).tolist() == [1, 3]
    assert sources.fingerprint(data) != before
    with pytest.raises(UserError, match="which DVC empties"):
        read("photos", corrections="reports/labels.csv")


def test_the_positive_class_is_named_and_chosen_and_classes_keep_intervals_in_groups():
    write_folder(fashion(("shirt", "coat"), train=200, test=120), Path("photos"))
    grouped = {"group": r"^(\w+/\w+/\d{3})"}
    second = run(**grouped)["a"]
    first = run(positive="coat", **grouped)["a"]
    assert (first["positive_class"], second["positive_class"]) == ("coat", "shirt")
    assert first["sensitivity"] == second["specificity"] != first["specificity"]
    coat, shirt = (row for row in table("classes.csv") if row["study"] == "a")
    assert float(coat["recall_low"]) < float(coat["recall"]) == pytest.approx(first["sensitivity"])
    found = int(coat["test_images"]) - int(coat["mistakes"])
    assert float(coat["precision"]) == pytest.approx(found / (found + int(shirt["mistakes"])))
    with pytest.raises(UserError, match=r"data\.positive: .* Did you mean coat"):
        run(positive="cot")


def test_adjusting_for_uneven_classes_changes_no_doubt():
    whole = fashion(("shirt", "coat"), train=900, test=100)
    write_folder(
        take(whole, np.flatnonzero(whole.labels | (np.arange(1000) % 8 == 0))), Path("photos")
    )

    def doubted(**keys):
        run_stages(
            tracked=False, data={"source": "photos"}, studies={"a": {"weight_decay": 0.1} | keys}
        )
        return sum(float(row["doubt"]) for row in table("labels.csv"))

    assert doubted(class_weight="adjusted") == pytest.approx(doubted(), rel=0.25)
