"""What to try next for a given model: a sentence, and the change to params.yaml."""

from fitgap.analysis.evidence import Evidence
from fitgap.settings.recipe import ENCODER_SIDE
from fitgap.text import wording

STRONG_DECAY = 0.1
SWEEP_OF_DECAYS = "sweep: {weight_decay: [1e-4, 0.001, 0.01, 0.1, 1]}"


def smaller_steps(learning_rate: float) -> tuple[str, str]:
    return (
        "Take smaller steps",
        f"learning_rate: {wording.value(float(f'{learning_rate / 10:.2g}'))}",
    )


def more_capacity(evidence: Evidence) -> tuple[str, str]:
    recipe = evidence.chosen.recipe
    if recipe.fine_tunes:
        return "Train more of the network", f"fine_tune: {2 * recipe.fine_tune}"
    if (evidence.weakest or evidence.chosen).recipe.weight_decay >= STRONG_DECAY:
        return "Try weaker decay", SWEEP_OF_DECAYS
    if recipe.model == "linear":
        network = "convnet" if evidence.images and recipe.features == "pixels" else "mlp"
        return "Try a model that can bend", f"model: {network}\noptimizer: sgd"
    if recipe.model not in ("mlp", "convnet"):
        return "Enlarge the network, or train longer", f"epochs: {2 * recipe.epochs}"
    wider = f"width: {wording.value(2 * recipe.width)}\nepochs: {2 * recipe.epochs}"
    return "Try a wider model, trained longer", wider


def more_restraint(evidence: Evidence) -> tuple[str, str]:
    recipe = evidence.chosen.recipe
    if "weight_decay" not in evidence.swept:
        return (
            "Sweep the decay",
            "sweep: {weight_decay: auto}" if recipe.fine_tunes else SWEEP_OF_DECAYS,
        )
    if recipe.encoder and (recipe.encoder_size or ENCODER_SIDE) < ENCODER_SIDE:
        larger = f"encoder_size: {ENCODER_SIDE}\ndata: {{image_size: {ENCODER_SIDE}}}"
        return "Try showing the encoder more detail", larger
    if recipe.encoder:
        # The gap that is left on pretrained features closes with more images, not with a prior.
        return "", ""
    pixels = evidence.images and recipe.features == "pixels"
    if recipe.model == "linear" and pixels and not recipe.augment:
        return "Try features that ignore small shifts", "features: hog"
    if recipe.optimizer == "exact" and recipe.penalty == "l2":
        return "Try a prior that drops useless inputs", "penalty: l1"
    if recipe.optimizer != "exact" and pixels and "shift" not in recipe.augment:
        return "Try shifted copies of the images", "augment: [shift]"
    if recipe.model in ("mlp", "convnet"):
        return "Try a simpler model", f"width: {wording.value(recipe.width / 2)}"
    stronger = wording.value(3 * recipe.weight_decay or 1e-3)
    return "Add data, or narrow the gap with more decay", f"weight_decay: {stronger}"
