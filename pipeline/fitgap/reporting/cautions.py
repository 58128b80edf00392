"""The results of the data checks in words: the cautions that weaken a claim, and what passed.

The sentences are in templates/sentences/cautions.jinja.
"""

from collections.abc import Sequence

from fitgap.analysis.data_checks import Shortcut
from fitgap.analysis.summary import DataSummary, ProjectSummary, StudySummary
from fitgap.data.dataset import Caution
from fitgap.reporting.sentences import say

CORRECTIONS_LINE = "  corrections: corrections.csv"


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
    ]
    return [*data.source_cautions, *(Caution(kind, text) for kind, text in optional_texts if text)]


def sort_checks(summary: ProjectSummary) -> tuple[list[str], list[str]]:
    """Return the cautions that a page shows as warnings, and what was handled or passed."""
    data, cautions = summary.data, list_cautions(summary)
    handled = None
    if data.siblings and not data.siblings.source_has_test_set:
        handled = _warn_of_siblings(data, summary.delivered)
    warnings = [caution.text for caution in cautions if caution.text != handled]
    passed = _list_passed_checks(data, cautions)
    return warnings, [handled, *passed] if handled else passed


def _list_passed_checks(data: DataSummary, cautions: list[Caution]) -> list[str]:
    """Return a sentence for each check that gave none of these cautions."""
    failed = {caution.kind for caution in cautions}
    sentences = list(data.split_notes)
    if data.is_images and "leaks" not in failed:
        sentences.append(describe_few_leaks(data))
    if data.siblings and "siblings" not in failed:
        sentences.append(say("cautions.siblings", siblings=data.siblings))
    if data.is_user_data and "shortcut" not in failed:
        has_run = data.shortcuts is not None
        sentences.append(
            say("cautions.no_shortcuts" if has_run else "cautions.shortcuts_unchecked")
        )
    if data.labels and "labels" not in failed:
        sentences.append(say("cautions.wrong_labels", labels=data.labels))
    return sentences


def _join(*sentences: str | None) -> str:
    return " ".join(sentence for sentence in sentences if sentence)


def describe_few_leaks(data: DataSummary) -> str:
    """Describe leaks that are too few for a caution."""
    if data.leak_pairs:
        return _join(*data.leak_warnings, say("cautions.few_leaks"))
    return say("cautions.no_leaks")


def describe_error_without_leaks(study: StudySummary) -> str | None:
    leaks = study.performance.leaks if study.performance else None
    if leaks is None:
        return None
    if leaks.left_out:
        return say("cautions.leaks_left_out", leaks=leaks)
    return say("cautions.leaks_kept", leaks=leaks, study=study)


def _warn_of_leaks(data: DataSummary, study: StudySummary) -> str | None:
    leaks = study.performance.leaks if study.performance else None
    if leaks and leaks.lost_classes:
        lost = say("cautions.lost_classes", classes=leaks.lost_classes)
        return _join(*data.leak_warnings, lost, say("cautions.mend_leaks"))
    return _join(*data.leak_warnings, say("cautions.mend_leaks")) if data.leaks_notable else None


def describe_error_ignoring_siblings(study: StudySummary) -> str | None:
    if study.error_ignoring_siblings is None:
        return None
    return say("cautions.siblings_flatter", study=study)


def _warn_of_siblings(data: DataSummary, study: StudySummary) -> str | None:
    if data.siblings is None or not data.siblings.notable:
        return None
    return _join(
        say("cautions.siblings", siblings=data.siblings),
        describe_error_ignoring_siblings(study),
        say("cautions.mind_siblings"),
    )


def _warn_of_chains(data: DataSummary) -> str | None:
    return say("cautions.chains", images=data.chained_images) if data.chained_images else None


def describe_shortcuts(shortcuts: Sequence[Shortcut] | None) -> str | None:
    """Return the caution about these shortcuts, or None if there are none."""
    if not shortcuts:
        return None
    return say("cautions.shortcuts", strongest=shortcuts[0], others=shortcuts[1:])


def _how_to_correct() -> str:
    return f"{say('cautions.how_to_correct')}\ndata:\n{CORRECTIONS_LINE}"


def _warn_of_wrong_labels(data: DataSummary) -> str | None:
    # A published benchmark's labels are not the user's to correct.
    if data.labels is None or not data.labels.many or not data.is_user_data:
        return None
    found = say("cautions.wrong_labels", labels=data.labels)
    return _join(found, say("cautions.why_correct"), _how_to_correct())


def describe_corrections(study: StudySummary) -> str | None:
    corrections = study.performance.corrections if study.performance else None
    if corrections is None:
        return None
    return say("cautions.corrections", study=study, corrections=corrections)


def _warn_of_corrections(study: StudySummary) -> str | None:
    corrections = describe_corrections(study)
    return corrections and _join(corrections, say("cautions.corrections_flatter"))
