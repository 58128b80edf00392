"""Shortcuts, doubtful labels, the user's corrections, and the class to detect."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import special
from sklearn import metrics

from fitgap.analysis.data_checks import find_label_issues, find_shortcuts
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.data import sources
from fitgap.data.splitting import holdout_split
from fitgap.errors import UserError
from fitgap.reporting.cautions import describe_shortcuts
from projects import read_csv, run_stages
from support import fashion, read, save, scene, take, write_folder

EASY_CLASSES = ("trouser", "pullover", "sneaker")


def read_cautions():
    return json.loads(Path("reports/summary.json").read_text())["cautions"]


def add_border(image):
    pixels = np.array(image)
    pixels[0], pixels[-1] = 250, 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.parametrize(
    ("cue", "change", "suffix"),
    [
        ("width and height", lambda image: image.resize((32, 40)), "png"),
        ("file format", lambda image: image, "bmp"),
        ("brightness", lambda image: image.point(lambda level: level + 60), "png"),
        ("border", add_border, "png"),
        ("file size", lambda image: image.point(lambda level: level // 32 * 32 + 16), "png"),
    ],
)
def test_a_shortcut_is_named_only_if_it_follows_the_label(cue, change, suffix, independent):
    for seed in range(160):
        label = seed % 2
        is_changed = seed // 2 % 2 if independent else label
        if is_changed:
            save(change(scene(seed, 32)), f"photos/{label}/{seed}.{suffix}")
        else:
            save(scene(seed, 32), f"photos/{label}/{seed}.png")
    dataset = read("photos")
    caution = describe_shortcuts(find_shortcuts(dataset, holdout_split(dataset, SplitConfig())))
    if independent:
        assert caution is None
    else:
        assert cue in caution


@pytest.mark.parametrize(("images", "is_checked"), [(6, False), (60, True)])
def test_no_shortcut_is_reported_only_if_one_could_have_been_found(images, is_checked):
    for seed in range(images):
        save(scene(seed, 32), f"photos/{seed % 2}/{seed}.png")
    data = {"source": "photos", "image_size": 8}
    run_stages(tracked=False, data=data, studies={"a": {}})
    page = Path("reports/README.md").read_text()
    assert ("gives its label away" in page) == is_checked
    assert ("too few images to check" in page) != is_checked


def simulate_labels(noise, margin=6, classes=5, images=2000):
    """Return the issues that are found in noisy labels, and which labels are really wrong."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(images, classes))
    logits[np.arange(images), rng.integers(classes, size=images)] += margin
    true_labels = (special.softmax(logits, 1).cumsum(1) < rng.random((images, 1))).sum(1)
    is_wrong = rng.random(images) < noise
    labels = (true_labels + is_wrong * rng.integers(1, classes, images)) % classes
    # A model that was trained on wrong labels is underconfident.
    return find_label_issues(logits / 2, labels, np.ones(images, bool)), is_wrong


def test_the_share_of_wrong_labels_is_estimated_and_they_are_flagged():
    issues, is_wrong = simulate_labels(0.1)
    assert issues.doubt.sum() == pytest.approx(is_wrong.sum(), rel=0.1)
    assert metrics.roc_auc_score(is_wrong, issues.doubt) > 0.98
    assert metrics.precision_score(is_wrong, issues.flagged) > 0.8
    assert metrics.recall_score(is_wrong, issues.flagged) > 0.8
    assert issues.many


@pytest.mark.parametrize(("noise", "margin"), [(0, 6), (0.01, 6), (0, 1), (0.5, 20)])
def test_clean_labels_or_a_weak_model_raise_no_alarm(noise, margin):
    issues, is_wrong = simulate_labels(noise, margin, classes=2)
    assert not issues.many
    assert issues.flagged.sum() <= 1.5 * is_wrong.sum() + 5


def test_a_class_that_the_model_often_misses_is_not_judged():
    labels = np.repeat([0, 1], [400, 150])
    predicted = np.repeat([1, 0, 1], [4, 446, 100])
    issues = find_label_issues(5 * np.eye(2)[predicted], labels, np.ones(550, bool))
    assert issues.too_hard.tolist() == [False, True]
    assert np.flatnonzero(issues.flagged).tolist() == [0, 1, 2, 3]


def test_a_rare_class_is_still_judged_when_wrong_labels_are_much_of_it():
    true_labels = np.repeat([0, 1, 2], [1000, 1000, 60])
    is_wrong = np.arange(2060) % 10 == 0
    labels = (true_labels + is_wrong * (1 + np.arange(2060) // 10 % 2)) % 3
    issues = find_label_issues(5 * np.eye(3)[true_labels], labels, np.ones(2060, bool))
    assert (issues.flagged == is_wrong).all()


@pytest.fixture
def mislabelled():
    """Move every ninth photo to a wrong class, and return the true class of each moved file."""
    write_folder(fashion(EASY_CLASSES, train=300, test=120, size=28), Path("photos"))
    moved = {}
    for number, path in enumerate(sorted(Path("photos").glob("*/*/*"))[::9]):
        other = EASY_CLASSES[(EASY_CLASSES.index(path.parent.name) + 1 + number % 2) % 3]
        new_path = path.rename(path.parents[1] / other / f"={path.name}")
        moved[new_path.relative_to("photos").as_posix()] = path.parent.name
    return moved


def run_project(**data):
    """Run a weak and a good study on photos/, and return the good one's metrics."""
    studies = {"weak": {"weight_decay": 1e4}, "a": {"weight_decay": 1}}
    project = run_stages(tracked=False, data={"source": "photos"} | data, studies=studies)
    return project.metrics()["a"]


def test_wrong_labels_are_listed_shown_and_corrected_without_touching_the_source(mislabelled):
    before = run_project()
    rows = read_csv("reports/labels.csv")
    assert len(rows) == 420 - before.get("leaked_test_images", 0)
    doubts = [float(row["doubt"]) for row in rows]
    assert doubts == sorted(doubts, reverse=True)
    flagged = {row["path"]: row["suggested"] for row in rows if row["flagged"] == "True"}
    assert len(flagged.items() & mislabelled.items()) >= 0.8 * max(len(flagged), len(mislabelled))
    assert [caution["kind"] for caution in read_cautions()] == ["labels"]
    assert rows[0]["path"] in Path("reports/report.html").read_text()

    files = {path: path.read_bytes() for path in Path("photos").glob("*/*/*")}
    dropped = next(name for name in mislabelled if name.startswith("test"))
    lines = [f"{path},{label}\n" for path, label in (mislabelled | {dropped: ""}).items()]
    Path("fixed.csv").write_text("path,label\n" + "".join(lines))
    after = run_project(corrections="fixed.csv")
    in_test = sum(name.startswith("test") for name in mislabelled)
    assert (after["corrected_test_labels"], after["dropped_test_images"]) == (in_test - 1, 1)
    assert after["claimed_error"] < 0.03
    assert after["error_without_corrections"] == pytest.approx(before["claimed_error"], abs=0.02)
    assert f"changed {in_test - 1} test labels and dropped 1" in read_cautions()[0]["text"]
    assert dropped not in {row["path"] for row in read_csv("reports/labels.csv")}
    assert files == {path: path.read_bytes() for path in Path("photos").glob("*/*/*")}


def test_shuffled_test_labels_change_no_choice_and_no_doubt_of_the_others(mislabelled):
    def outside_test():
        run_project()
        chosen = json.loads(Path("reports/verdicts.json").read_text())["studies"]["a"]["selected"]
        return chosen, [row for row in read_csv("reports/labels.csv") if row["side"] != "test"]

    before = outside_test()
    for number, path in enumerate(sorted(Path("photos/test").glob("*/*"))):
        path.rename(Path("photos/test", EASY_CLASSES[number % 3], path.name))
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


def test_the_positive_class_can_be_chosen_and_class_results_have_intervals():
    write_folder(fashion(("shirt", "coat"), train=200, test=120), Path("photos"))
    grouped = {"group": r"^(\w+/\w+/\d{3})"}
    for_shirt = run_project(**grouped)
    for_coat = run_project(positive="coat", **grouped)
    assert (for_coat["positive_class"], for_shirt["positive_class"]) == ("coat", "shirt")
    assert for_coat["sensitivity"] == for_shirt["specificity"] != for_coat["specificity"]
    coat, shirt = (row for row in read_csv("reports/classes.csv") if row["study"] == "a")
    assert (
        float(coat["recall_low"]) < float(coat["recall"]) == pytest.approx(for_coat["sensitivity"])
    )
    recalled = int(coat["test_images"]) - int(coat["mistakes"])
    assert float(coat["precision"]) == pytest.approx(recalled / (recalled + int(shirt["mistakes"])))
    with pytest.raises(UserError, match=r"data\.positive: .* Did you mean coat"):
        run_project(positive="cot")


def test_adjusting_for_uneven_classes_changes_no_doubt():
    dataset = fashion(("shirt", "coat"), train=900, test=100)
    with_few_shirts = np.flatnonzero(dataset.labels | (np.arange(1000) % 8 == 0))
    write_folder(take(dataset, with_few_shirts), Path("photos"))

    def total_doubt(**keys):
        run_stages(
            tracked=False, data={"source": "photos"}, studies={"a": {"weight_decay": 0.1} | keys}
        )
        return sum(float(row["doubt"]) for row in read_csv("reports/labels.csv"))

    assert total_doubt(class_weight="adjusted") == pytest.approx(total_doubt(), rel=0.25)
