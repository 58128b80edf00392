"""How well siblings and wrong labels are found, on real photos."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from scipy.special import softmax
from sklearn import linear_model, metrics, pipeline, preprocessing

import fitgap
from benchmarks.tiles import with_groups
from fitgap.commands.pace import ENCODER
from fitgap.config import paths
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.recipe import Recipe
from fitgap.data import images, sources, splitting
from fitgap.data.partition import Partition
from fitgap.data.siblings.links import find_links
from fitgap.models.features import extractor
from fitgap.results import StudyResults
from fitgap.utils.escaping import write_csv
from fitgap.utils.formatting import percent

SIDE, SEEDS, COPIES, FLIPPED = 112, 5, 200, 0.1


def _saved_again(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES = {
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "brightened by 30%": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "at JPEG quality 50": lambda image: _saved_again(image, 50),
    "cropped by 5% all round": lambda image: image.crop(
        np.multiply(image.size * 2, (0.05, 0.05, 0.95, 0.95)).tolist()
    ),
}


def _tile_errors(root: Path, tiles: Path) -> None:
    grouped = sources.read(
        DataConfig(source=str(with_groups(tiles, root / "t.csv")), image_size=SIDE)
    )
    plain = sources.read(DataConfig(source=str(tiles), image_size=SIDE, exclude=("*.png",)))
    features = extractor(Recipe(features=ENCODER, encoder_size=SIDE), "cpu")(plain.inputs)
    row_of = {key: row for row, key in enumerate(plain.identities.tolist())}
    ways = {"nothing": plain, "the 214 groups": grouped}
    ways["the siblings that are found"] = Partition.of(plain, SplitConfig()).dataset
    for name, dataset in ways.items():
        own, labels = features[[row_of[key] for key in dataset.identities.tolist()]], dataset.labels
        errors = []
        for split in (SplitConfig(seed=seed, test=0) for seed in range(SEEDS)):
            said = np.empty_like(labels)
            for fold in splitting.folds(dataset, splitting.holdout_split(dataset, split), 5, split):
                head = linear_model.LogisticRegression(C=0.1, class_weight="balanced", max_iter=500)
                probe = pipeline.make_pipeline(preprocessing.StandardScaler(), head)
                probe.fit(own[fold.train], labels[fold.train])
                said[fold.validation] = probe.predict(own[fold.validation])
            errors.append(
                [np.mean(said != labels), 1 - metrics.balanced_accuracy_score(labels, said)]
            )
        error, balanced = map(percent, np.mean(errors, 0))
        print(f"- Tiles, with {name} kept together: error {error}, balanced {balanced}", flush=True)


def _copies_found(title: str, data: DataConfig) -> None:
    dataset = sources.read(data)
    rows = np.random.default_rng(0).permutation(len(dataset))[: COPIES * len(CHANGES)]
    with sources.originals(data) as original:
        copies = [
            _saved_again(change(images.as_image(original(dataset.names[row]))), 90)
            for change, own in zip(CHANGES.values(), rows.reshape(-1, COPIES), strict=True)
            for row in own
        ]
    shape = dataset.inputs.shape[1:]
    prepared = [images.prepare(images.as_stored(one), shape, dataset.preparation) for one in copies]
    every = np.concatenate([dataset.inputs, prepared])
    pairs = find_links(every, np.arange(len(every))).pairs
    linked = set(map(tuple, pairs.tolist()))
    found = np.array([(row, len(dataset) + at) in linked for at, row in enumerate(rows.tolist())])
    shares = zip(CHANGES, found.reshape(-1, COPIES).mean(1), strict=True)
    natural = len(np.unique(pairs[pairs.max(1) < len(dataset)]))
    print(
        f"- {title}: {', '.join(f'{percent(share)} {name}' for name, share in shares)}. "
        f"{natural:,} of its own {len(dataset):,} images are linked.",
        flush=True,
    )


def _wrong_labels(root: Path, clothing: Path) -> None:
    from cleanlab.filter import find_label_issues

    files, random = sorted(clothing.glob("*/*/*.jpg")), np.random.default_rng(0)
    classes, true = np.unique([file.parent.name for file in files], return_inverse=True)
    flipped = random.random(len(files)) < FLIPPED
    given = (true + flipped * random.integers(1, len(classes), len(files))) % len(classes)
    rows = [{"path": file, "label": classes[at]} for file, at in zip(files, given, strict=True)]
    write_csv(root / "flipped.csv", ["path", "label"], rows)
    keys = {"features": ENCODER, "encoder_size": SIDE, "weight_decay": "auto"}
    fitgap.study(root / "flipped.csv", folder=root / "flipped", **keys)
    is_wrong = dict(zip(map(str, files), flipped, strict=True))
    listed = list(csv.DictReader((root / "flipped/reports/labels.csv").read_text().splitlines()))
    wrong, doubt = (
        [is_wrong[row["path"]] for row in listed],
        [float(row["doubt"]) for row in listed],
    )

    stored = StudyResults.load(root / "flipped/models/study")
    held_out = [(one, "validation") for one in stored.checks] + [(stored.model(), "test")]
    held_out = [(one, side) for one, side in held_out if one.predictions(side)]
    said = {
        at: np.concatenate([one.predictions(side)[at] for one, side in held_out])
        for at in ("row", "label")
    }
    scores = np.concatenate([one.scores(side) for one, side in held_out])
    with paths.use_project(root / "flipped"):
        names = Partition.load().dataset.names
    flags = {
        "fitgap": (wrong, [row["flagged"] == "True" for row in listed]),
        "cleanlab": (
            [is_wrong[names[row]] for row in said["row"]],
            find_label_issues(said["label"], softmax(scores, 1), n_jobs=1),
        ),
    }
    print(
        f"- Clothing with {flipped.sum()} labels flipped: AUROC "
        f"{metrics.roc_auc_score(wrong, doubt):.3f}, and {sum(doubt):.0f} are estimated."
    )
    for name, both in flags.items():
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(*both, average="binary")
        print(
            f"  - {name}: precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}", flush=True
        )


def claims(root: Path, clothing: Path, tiles: Path) -> None:
    with paths.use_project(root):
        _tile_errors(root, tiles)
        _copies_found("Clothing", DataConfig(source=str(clothing)))
        _copies_found("Tiles", DataConfig(source=str(tiles), exclude=("*.png",)))
        _copies_found("Fashion-MNIST", DataConfig(source="fashion-mnist"))
    _wrong_labels(root, clothing)
