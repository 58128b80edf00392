"""A study's stored trials as the evidence that a diagnosis reads."""

import numpy as np

from fitgap.analysis import choice
from fitgap.analysis.choice import Setting
from fitgap.analysis.cures import CURES, DECAY
from fitgap.analysis.evidence import Effect, Evidence, Point
from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.study import StudyAnalysis
from fitgap.analysis.uncertainty import change

# A learning curve needs sizes that differ clearly.
CLEARLY_FEWER = 2 / 3


def _point(view: StudyAnalysis, setting: Setting) -> Point:
    trained = [result.predictions("train") for result in setting.results]
    clean = [
        view.judge.mistakes(one | {"label": view.dataset.labels[one["row"]]}) for one in trained
    ]
    history = [] if setting.recipe.optimizer == "exact" else setting.results[0].history
    return Point(
        recipe=setting.recipe,
        train_images=round(np.mean([len(one["row"]) for one in trained])),
        train_error=setting.mean(f"train_{view.protocol.metric}"),
        train_error_clean=float(np.mean([one.error for one in clean])),
        validation=setting.validation.mistakes,
        validation_loss=setting.validation.loss,
        curve={
            int(record["epoch"]): record[f"validation_{view.loss_measure}"] for record in history
        },
        converged=all(result.status == "finished" for result in setting.results),
        noise_floor=float(np.mean([view.noise_floor(result) for result in setting.results])),
    )


def _effects(view: StudyAnalysis, chosen: Setting) -> tuple[Effect, ...]:
    """Each allows for the other rows, and for the settings that its own was picked from."""
    pairs = {name: (chosen, best) for name, best in view.cured.items()}
    among = {name: len(view.cure_settings(name)) for name in pairs}
    if view.weakest:
        stronger = [one for one in view.decay_line(chosen) if one is not view.weakest]
        best = view.best_of(stronger) if chosen is view.weakest else chosen
        pairs = {DECAY: (view.weakest, best or chosen)} | pairs
        among[DECAY] = max(1, view.contenders - 1)
    return tuple(
        Effect(
            name,
            _point(view, before),
            _point(view, after),
            change(
                after.validation.mistakes,
                before.validation.mistakes,
                len(pairs) * among[name],
                view.protocol.cross_validates,
            ),
            CURES[name].regularises
            and (name != DECAY or after.recipe.weight_decay > before.recipe.weight_decay),
        )
        for name, (before, after) in pairs.items()
    )


def _learning_curve(view: StudyAnalysis, images: int) -> tuple[Point, ...]:
    """From the study's own sweep of train_size, and from what `cures: true` has added."""
    trials = (one for one in view.stored.cures if one.trial.role == "curve")
    winners = [view.best_of(own) for own in choice.by_problem(trials, view.judge).values()]
    winners += [view.best_with(train_size=size) for size in view.values("train_size") if size]
    by_size = {one.recipe.train_size or images: one for one in winners if one}
    sizes = sorted(size for size in by_size if size <= CLEARLY_FEWER * images)
    return tuple(_point(view, by_size[size]) for size in sizes)


def gather(view: StudyAnalysis, chosen: Setting) -> Evidence:
    point, dataset = _point(view, chosen), view.dataset
    curve = _learning_curve(view, point.train_images)
    outgrown = chosen.recipe.train_size and view.delivered in view.in_role("refit")
    majority = [view.majority_mistakes(one.predictions("validation")) for one in chosen.results]
    test_rows, groups = view.splits.non_test if view.nested else view.splits.test, dataset.groups
    strongest = [one for one in view.decay_line(chosen) if one.id not in view.barred][-1]
    own = point.validation
    by_class = np.bincount(dataset.labels[own.rows], own.weights * own.wrong, len(dataset.classes))
    return Evidence(
        chosen=point,
        baseline=Mistakes.mean(majority),
        class_counts=dict(zip(dataset.classes, view.class_counts.tolist(), strict=True)),
        test_units=len(test_rows if groups is None else np.unique(groups[test_rows])),
        images=dataset.is_images,
        balanced=view.balanced,
        cross_validated=view.protocol.cross_validates,
        nested=view.nested,
        refit_images=len(view.splits.non_test) if outgrown else None,
        bayes_error=dataset.bayes_error(chosen.recipe.dimensions),
        weakest=_point(view, view.weakest) if view.weakest else None,
        less_data=curve[-1] if curve else None,
        swept={key: view.values(key) for key in view.swept if len(view.values(key)) > 1},
        diverged=[view.label(one.recipe) for one in view.settings if one.id in view.barred],
        contenders=view.contenders,
        searched=view.stored.searched,
        unconverged=[
            view.label(one.recipe)
            for one in view.settings
            if one is not chosen and any(result.status == "unconverged" for result in one.results)
        ],
        effects=_effects(view, chosen),
        treated=view.protocol.cures,
        strongest=_point(view, strongest),
        learning_curve=curve,
        class_mistakes=dict(zip(dataset.classes, by_class.tolist(), strict=True)),
    )
