"""`weight_decay: auto` against a dense grid, on studies of the examples."""

from pathlib import Path

from ruamel.yaml import YAML

import fitgap
from fitgap.commands import init
from fitgap.config.auto import value_at

# An example, its study, and the keys that pick one line of its sweep.
STUDIES = (
    ("classroom", 0, {}),
    ("more-data", 0, {"train_size": 300}),
    ("priors", 0, {"penalty": "l2"}),
    ("dimensions", 0, {"train_size": 200}),
    ("circle", 1, {}),
    ("classroom", 1, {}),
)
# Four values a decade, from 1e-6 to 100.
DENSE = [value_at(step) for step in range(-24, 9)]


def search(_: Path, __: int) -> None:
    for example, number, line in STUDIES:
        tree = YAML(typ="safe").load(init.params_text(example, None))
        name, keys = list(tree["studies"].items())[number]
        keys = {key: at for key, at in keys.items() if key not in ("sweep", "weight_decay")}
        source, losses = tree["data"].pop("source"), []
        for decays in ("auto", DENSE):
            sweep = {"sweep": {"weight_decay": decays}}
            trials = fitgap.study(source, data=tree["data"], **keys | line | sweep).trials
            losses.append(trials.groupby("weight_decay").validation_loss.mean())
        print(
            f"- {example}, {name}: **{losses[0].min() / losses[1].min():.4f}** of the grid's loss, "
            f"with {len(losses[0])} of its {len(losses[1])} settings",
            flush=True,
        )
