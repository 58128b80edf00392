"""Where a delivered model fails: its worst class in words, and its mistakes as photos."""

import numpy as np

from fitgap.analysis.classes import class_errors
from fitgap.analysis.study import StudyAnalysis
from fitgap.reporting.galleries import Gallery, ThumbnailCache, varied
from fitgap.utils.formatting import count, percent

MOST_SHOWN = 96


def commonest(view: StudyAnalysis) -> str:
    wrong, names = (
        view.confusion * (1 - np.eye(len(view.confusion), dtype=int)),
        view.dataset.classes,
    )
    if not wrong.any():
        return "It makes no mistake."
    true, said = np.unravel_index(wrong.argmax(), wrong.shape)
    worst = int(np.nanargmax(errors := class_errors(view.confusion)))
    return (
        f"Its worst class is {names[worst]}, of which it gets {percent(errors[worst])} wrong. Its "
        f"commonest mistake is to take {names[true]} for {names[said]}: {wrong.max():,} of "
        f"{count(int(wrong.sum()), 'mistake')}."
    )


def gallery(view: StudyAnalysis, darkroom: ThumbnailCache, most: int = MOST_SHOWN) -> Gallery:
    test, dataset, photos = view.test_predictions, view.dataset, []
    worst = view.worst_mistakes(len(dataset)) if test and dataset.is_images else np.empty(0, int)
    for at in worst[varied(dataset, test["row"][worst], most)] if len(worst) else ():
        true, said = (dataset.classes[test[key][at]] for key in ("label", "predicted"))
        sure = f" ({test['confidence'][at]:.0%} sure)" if view.gives_probabilities else ""
        photos.append(darkroom.photo(int(test["row"][at]), f"{true}, taken for {said}{sure}", said))
    note = (
        f"Of {count(len(worst), 'mistake')}, each class's most confident come first, and no two "
        "show the same thing. Some may only have the wrong label."
    )
    return Gallery(f"Mistakes of {view.name}", photos, note)
