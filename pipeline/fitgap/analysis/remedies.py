"""Rules of thumb for a study that went wrong: a sentence, and the change to params.yaml."""

from fitgap.analysis.evidence import Evidence
from fitgap.utils import formatting

STRONG_DECAY = 0.1
MEASURE = ("To measure what would help", "cures: true")
SWEEP_OF_DECAYS = "sweep: {weight_decay: [1e-4, 0.001, 0.01, 0.1, 1]}"


def smaller_steps(learning_rate: float) -> tuple[str, str]:
    return (
        "Take smaller steps",
        f"learning_rate: {formatting.value(float(f'{learning_rate / 10:.2g}'))}",
    )


def more_capacity(evidence: Evidence) -> tuple[str, str]:
    recipe = evidence.chosen.recipe
    if recipe.fine_tunes:
        return "Train more of the network", f"fine_tune: {2 * recipe.fine_tune}"
    if (evidence.weakest or evidence.chosen).recipe.weight_decay >= STRONG_DECAY:
        return "Try weaker decay", SWEEP_OF_DECAYS
    if evidence.treated:
        return "", ""
    if recipe.model == "linear":
        network = "convnet" if evidence.images and recipe.features == "pixels" else "mlp"
        return "Try a model that can bend", f"model: {network}\noptimizer: sgd"
    if recipe.model not in ("mlp", "convnet"):
        return "Enlarge the network, or train longer", f"epochs: {2 * recipe.epochs}"
    wider = f"width: {formatting.value(2 * recipe.width)}\nepochs: {2 * recipe.epochs}"
    return "Try a wider model, trained longer", wider


def more_restraint(evidence: Evidence) -> tuple[str, str]:
    recipe = evidence.chosen.recipe
    if "weight_decay" not in evidence.swept:
        return (
            "Sweep the decay",
            "sweep: {weight_decay: auto}" if recipe.fine_tunes else SWEEP_OF_DECAYS,
        )
    return ("", "") if evidence.treated else MEASURE
