"""The results of the data checks in words: the cautions that weaken a claim, and what passed."""

from collections.abc import Sequence

from fitgap.analysis.data_checks import LabelSummary, Shortcut, SiblingSummary
from fitgap.analysis.summary import DataSummary, ProjectSummary, StudySummary
from fitgap.data.dataset import Caution
from fitgap.errors import join_names
from fitgap.reporting.findings import format_estimate
from fitgap.utils.formatting import count, percent

HOW_TO_CORRECT = (
    "In report.html, decide on each doubtful label and save corrections.csv; or copy its row from "
    "reports/labels.csv into that file, with the right label or an empty one to drop the image. "
    "Put the file beside params.yaml, and write there, under data:"
    "\n  corrections: corrections.csv"
)


def list_cautions(summary: ProjectSummary) -> list[Caution]:
    """Return all that weakens the delivered study's claim, each with what to do about it."""
    data, study = summary.data, summary.delivered
    optional_texts = [
        ("leaks", _warn_of_leaks(data, study)),
        ("siblings", _warn_of_siblings(data, study)),
        ("siblings", _warn_of_chains(data)),
        ("shortcut", describe_shortcuts(data.shortcuts)),
        ("labels", _warn_of_wrong_labels(data)),
        ("labels", _warn_of_corrections(study)),
        *(("split", text) for text in data.split_warnings),
        ("choice", _warn_of_close_rivals(summary)),
    ]
    return [*data.source_cautions, *(Caution(kind, text) for kind, text in optional_texts if text)]


def list_passed_checks(data: DataSummary, cautions: list[Caution]) -> list[str]:
    """Return a sentence for each check that gave none of these cautions."""
    failed = {caution.kind for caution in cautions}
    sentences = []
    if data.is_images and "leaks" not in failed:
        sentences.append(describe_few_leaks(data))
    if data.siblings and "siblings" not in failed:
        sentences.append(_describe_siblings(data.siblings))
    if data.is_user_data and "shortcut" not in failed:
        sentences.append("No image's size, file format, brightness or border gives its label away.")
    if data.labels and "labels" not in failed:
        sentences.append(_describe_wrong_labels(data.labels))
    return sentences


# Leaks


def describe_few_leaks(data: DataSummary) -> str:
    """Describe leaks that are too few for a caution."""
    if data.leak_pairs:
        return (
            "Copies across the splits, or with two labels, are too few to matter: "
            f"{data.leak_pairs:,}."
        )
    kind = "sibling" if data.siblings_searched else "near-copy"
    return f"No copy or {kind} was found across the splits, and no image with two labels."


def describe_error_without_leaks(study: StudySummary) -> str | None:
    if study.performance is None or study.performance.leaks is None:
        return None
    leaks = study.performance.leaks
    if leaks.error_without is None:
        return "Every test image repeats one that the model has seen, so none tests it."
    text = (
        f"Without the {count(leaks.images, 'leaked image')}, the {study.metric_name} is "
        f"{format_estimate(leaks.error_without)}."
    )
    if leaks.left_out:
        with_leaks = study.performance.error_by(study.metric)
        text += f" With them it is {percent(with_leaks.value)}, which is not to be claimed."
    return text


def _warn_of_leaks(data: DataSummary, study: StudySummary) -> str | None:
    leaks = study.performance.leaks if study.performance else None
    lost_classes = leaks.lost_classes if leaks else ()
    if not lost_classes and not data.leaks_notable:
        return None
    sentences = list(data.leak_warnings)
    if leaks:
        sentences.append(f"{study.name}: {describe_error_without_leaks(study)}")
    if lost_classes:
        sentences.append(
            f"No test image of {join_names(lost_classes)} is left, so the claim says nothing of "
            "that."
        )
    sentences.append(
        "reports/leaks.csv names each pair. Keep one of the two, or put both in one split."
    )
    return " ".join(sentences)


# Siblings


def _describe_siblings(siblings: SiblingSummary) -> str:
    if siblings.source_has_test_set:
        where = "fold, and wherever fitgap makes the split"
    else:
        where = "split and fold"
    return (
        f"{siblings.images_with_siblings:,} of {count(siblings.total_images, 'image')} have "
        f"siblings, which seem to show the same thing. They make {count(siblings.sets, 'set')}, "
        f"the largest of {siblings.largest_set:,}. A set stays together in each {where}."
    )


def describe_error_ignoring_siblings(study: StudySummary) -> str | None:
    if study.error_ignoring_siblings is None:
        return None
    claimed = study.claim.error.value if study.claim else None
    return (
        f"The {study.metric_name} of {study.name} is {percent(study.error_ignoring_siblings)} if "
        f"siblings are ignored, {percent(claimed)} if not."
    )


def _warn_of_siblings(data: DataSummary, study: StudySummary) -> str | None:
    if data.siblings is None or not data.siblings.notable:
        return None
    sentences = [
        _describe_siblings(data.siblings),
        describe_error_ignoring_siblings(study),
        "The claim is for new things, so keep the sets of reports/siblings.csv together in any "
        "other test. If these are only look-alikes, set split.siblings to ignore.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _warn_of_chains(data: DataSummary) -> str | None:
    if not data.chained_images:
        return None
    return (
        f"{count(data.chained_images, 'image')} resemble each other in chains too long to keep in "
        "one split, so only the closest are kept together, and the claim may still flatter. If you "
        "know which belong together, name them with data.group."
    )


# Shortcuts


def describe_shortcuts(shortcuts: Sequence[Shortcut]) -> str | None:
    """Return the caution about these shortcuts, or None if there are none."""
    if not shortcuts:
        return None
    strongest, *others = shortcuts
    sentences = [
        f"An image's {strongest.cue} alone can give its label, with a balanced error of "
        f"{percent(strongest.error)} where the majority class has "
        f"{percent(strongest.majority_error)}."
    ]
    if others:
        cues = join_names(f"{shortcut.cue} ({percent(shortcut.error)})" for shortcut in others)
        sentences.append(f"So can these: {cues}.")
    sentences.append(
        "A model can learn that in place of the subject, and the claim would not hold for images "
        "gathered another way. Gather and save every class alike, or test on images from another "
        "camera or place."
    )
    return " ".join(sentences)


# Labels


def _describe_wrong_labels(labels: LabelSummary) -> str:
    judged = count(labels.judged, "label")
    if not labels.can_tell:
        return (
            f"Even the best study, {labels.study}, errs too often to tell how many of the {judged} "
            "that it judged are wrong, so none is flagged."
        )
    share = percent(labels.expected_wrong / labels.judged)
    return (
        f"About {labels.expected_wrong:,.0f} of {judged} ({share}) look wrong to the study "
        f"{labels.study}, which flags {labels.flagged:,}."
    )


def describe_label_check(labels: LabelSummary) -> list[str]:
    """Return the paragraphs that introduce the gallery of doubtful labels."""
    paragraphs = [
        f"{_describe_wrong_labels(labels)} Each image was judged by a model that was not trained "
        "on it. A hard image looks the same as a wrong label, so look before you decide."
    ]
    if not labels.judged_all:
        paragraphs.append("Training images are judged too in a study with folds: 5.")
    return [*paragraphs, HOW_TO_CORRECT]


def _warn_of_wrong_labels(data: DataSummary) -> str | None:
    # A published benchmark's labels are not the user's to correct.
    if data.labels is None or not data.labels.many or not data.is_user_data:
        return None
    return (
        f"{_describe_wrong_labels(data.labels)} Wrong labels teach mistakes and inflate the error. "
        f"{HOW_TO_CORRECT}"
    )


def describe_corrections(study: StudySummary) -> str | None:
    corrections = study.performance.corrections if study.performance else None
    if corrections is None or study.claim is None:
        return None
    dropped = counting = ""
    if corrections.dropped_images:
        dropped = f" and dropped {count(corrections.dropped_images, 'test image')}"
        counting = ", counting a dropped image as a mistake"
    return (
        f"data.corrections changed {count(corrections.changed_labels, 'test label')}{dropped}. The "
        f"{study.metric_name} of {study.name} is {percent(study.claim.error.value)} with the "
        f"corrections, and {percent(corrections.error_without)} by the source's own "
        f"labels{counting}."
    )


def _warn_of_corrections(study: StudySummary) -> str | None:
    corrections = describe_corrections(study)
    if corrections is None:
        return None
    return (
        f"{corrections} Correcting only what a model disputes flatters it. Check the other test "
        "labels as closely, or give both figures."
    )


# The choice among studies


def _warn_of_close_rivals(summary: ProjectSummary) -> str | None:
    if not summary.close_rivals:
        return None
    return (
        f"There is no test set, so {summary.delivered_name} was chosen over "
        f"{join_names(summary.close_rivals)} on the images that its claim rests on, and by no more "
        "than luck could give. The claim is a little flattered. To be sure of it, test on new "
        "images."
    )
