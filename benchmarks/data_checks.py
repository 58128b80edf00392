"""How well siblings, altered copies and wrong labels are found, on real photos."""

import csv
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from scipy.special import softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fitgap
from benchmarks import work
from fitgap.config import paths
from fitgap.config.params import DataConfig, SplitConfig
from fitgap.config.recipe import DEFAULT_ENCODER, Recipe
from fitgap.data import images, sources, splitting
from fitgap.data.dataset import Dataset
from fitgap.data.partition import Partition
from fitgap.data.siblings.search import find_links, find_near_copies
from fitgap.data.siblings.sets import label_components
from fitgap.models.features import build_extractor
from fitgap.results import StudyResults
from fitgap.utils.escaping import write_csv
from fitgap.utils.formatting import percent

NUM_SEEDS = 5
COPIES_PER_ALTERATION = 200
NUM_NEAR_COPY_ORIGINALS = 3000
FLIP_PROBABILITY = 0.1


def _compress(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def _crop(image: Image.Image) -> Image.Image:
    width, height = image.size
    return image.crop((0.05 * width, 0.05 * height, 0.95 * width, 0.95 * height))


Alterations = dict[str, Callable[[Image.Image], Image.Image]]

ALTERATIONS: Alterations = {
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "brightened by 30%": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "at JPEG quality 50": lambda image: _compress(image, 50),
    "cropped by 5% all round": _crop,
}
NEAR_COPY_ALTERATIONS: Alterations = {
    "at JPEG quality 50": lambda image: _compress(image, 50),
    "doubled in size": lambda image: image.resize((56, 56)),
    "shrunk to 20 pixels": lambda image: image.resize((20, 20)),
}


def siblings_and_labels(root: Path, clothing: Path, tiles: Path) -> None:
    with paths.use_project(root):
        _compare_tile_groupings(root, tiles)
        _count_copies_found("Clothing", DataConfig(source=str(clothing)))
        _count_copies_found("Tiles", DataConfig(source=str(tiles), exclude=work.TILE_MASKS))
        _count_copies_found("Fashion-MNIST", DataConfig(source="fashion-mnist"))
        _count_near_copies_found()
    _compare_with_cleanlab(root, clothing)


def solar_siblings(root: Path, solar: Path) -> None:
    """Prints how many solar cells of each kind are linked, though no cell is shown twice."""
    table = next(solar.rglob("labels.csv"))
    rows = [line.split() for line in table.read_text().splitlines()]
    manifest = root / "solar.csv"
    cells = [{"path": table.parent / path, "label": kind} for path, _, kind in rows]
    write_csv(manifest, ["path", "label"], cells)
    with paths.use_project(root):
        dataset = sources.read(DataConfig(source=str(manifest)))
    pairs = find_links(dataset.inputs, np.arange(len(dataset))).pairs
    sets = label_components(pairs, len(dataset))
    set_sizes = np.bincount(sets)[sets]
    for label, kind in enumerate(dataset.classes):
        sizes = set_sizes[dataset.labels == label]
        print(
            f"- {kind}: {np.sum(sizes > 1):,} of {len(sizes):,} cells are linked, "
            f"in sets of up to {sizes.max()}.",
            flush=True,
        )


def _compare_tile_groupings(root: Path, tiles: Path) -> None:
    """Prints a linear probe's error with no groups, the known ones, and the siblings found."""
    size = work.ENCODER_SIZE
    manifest = work.write_tile_manifest(tiles, root / "tiles.csv")
    grouped = sources.read(DataConfig(source=str(manifest), image_size=size))
    ungrouped = sources.read(
        DataConfig(source=str(tiles), image_size=size, exclude=work.TILE_MASKS)
    )
    extract = build_extractor(Recipe(features=DEFAULT_ENCODER, encoder_size=size), "cpu")
    features_by_identity = dict(zip(ungrouped.identities, extract(ungrouped.inputs), strict=True))
    datasets = {
        "nothing": ungrouped,
        "the 214 groups": grouped,
        "the siblings": Partition.build(ungrouped, SplitConfig(by="random")).dataset,
        "the 214 groups and their order": Partition.build(grouped, SplitConfig()).dataset,
        "the siblings and their order": Partition.build(ungrouped, SplitConfig()).dataset,
    }
    for name, dataset in datasets.items():
        features = np.array([features_by_identity[identity] for identity in dataset.identities])
        errors, balanced_errors = [], []
        for seed in range(NUM_SEEDS):
            predicted = _cross_validate(dataset, features, seed)
            errors.append(1 - metrics.accuracy_score(dataset.labels, predicted))
            balanced_errors.append(1 - metrics.balanced_accuracy_score(dataset.labels, predicted))
        print(
            f"- Tiles, with {name} kept together: error {percent(np.mean(errors))}, "
            f"balanced {percent(np.mean(balanced_errors))}",
            flush=True,
        )


def _cross_validate(dataset: Dataset, features: np.ndarray, seed: int) -> np.ndarray:
    """Returns each image's label as predicted by a probe that was trained on the other folds."""
    config = SplitConfig(seed=seed, test=0)
    predicted = np.empty_like(dataset.labels)
    for fold in splitting.folds(dataset, splitting.holdout_split(dataset, config), 5, config):
        head = LogisticRegression(C=0.1, class_weight="balanced", max_iter=500)
        probe = make_pipeline(StandardScaler(), head)
        probe.fit(features[fold.train], dataset.labels[fold.train])
        predicted[fold.validation] = probe.predict(features[fold.validation])
    return predicted


def _count_copies_found(title: str, data: DataConfig) -> None:
    """Adds altered copies to a data set, and prints how many are linked to their originals."""
    dataset = sources.read(data)
    shuffled = np.random.default_rng(0).permutation(len(dataset))
    rows = shuffled[: COPIES_PER_ALTERATION * len(ALTERATIONS)].tolist()
    alterations = list(ALTERATIONS.values())
    copies = []
    with sources.open_originals(data) as read_original:
        for index, row in enumerate(rows):
            alter = alterations[index // COPIES_PER_ALTERATION]
            copy = _compress(alter(images.to_pil(read_original(dataset.names[row]))), 90)
            pixels = images.from_pil(copy)
            copies.append(images.prepare(pixels, dataset.inputs.shape[1:], dataset.preprocessing))

    all_images = np.concatenate([dataset.inputs, copies])
    pairs = find_links(all_images, np.arange(len(all_images))).pairs
    linked = set(map(tuple, pairs.tolist()))
    is_found = np.array([(row, len(dataset) + index) in linked for index, row in enumerate(rows)])
    recalls = is_found.reshape(len(ALTERATIONS), COPIES_PER_ALTERATION).mean(1)
    results = [
        f"{percent(recall)} {name}" for name, recall in zip(ALTERATIONS, recalls, strict=True)
    ]
    num_linked_originals = len(np.unique(pairs[pairs.max(1) < len(dataset)]))
    print(
        f"- {title}: {', '.join(results)}. "
        f"{num_linked_originals:,} of its own {len(dataset):,} images are linked.",
        flush=True,
    )


def _count_near_copies_found() -> None:
    """Prints what the narrower rule of `split.siblings: ignore` finds in Fashion-MNIST."""
    dataset = sources.read(DataConfig(source="fashion-mnist"))
    originals = dataset.inputs[:NUM_NEAR_COPY_ORIGINALS]
    alterations = list(NEAR_COPY_ALTERATIONS.values())
    copies = []
    for row in range(COPIES_PER_ALTERATION * len(alterations)):
        copy = alterations[row // COPIES_PER_ALTERATION](images.to_pil(originals[row]))
        pixels = images.from_pil(copy)
        copies.append(images.prepare(pixels, originals.shape[1:], dataset.preprocessing))

    all_images = np.concatenate([originals, copies])
    first, second = find_near_copies(all_images, np.arange(len(all_images))).T
    is_copy = second - first == len(originals)
    counts = np.bincount(first[is_copy] // COPIES_PER_ALTERATION, minlength=len(alterations))
    results = [
        f"{percent(count / COPIES_PER_ALTERATION)} {name}"
        for name, count in zip(NEAR_COPY_ALTERATIONS, counts, strict=True)
    ]
    print(f"- Near-copies: {', '.join(results)}. {np.sum(~is_copy)} other pairs.", flush=True)


def _compare_with_cleanlab(root: Path, clothing: Path) -> None:
    """Flips some labels, and prints how well fitgap and cleanlab find them."""
    manifest, project = root / "flipped.csv", root / "flipped"
    is_flipped = _write_flipped_manifest(clothing, manifest)
    fitgap.study(
        manifest,
        folder=project,
        features=DEFAULT_ENCODER,
        encoder_size=work.ENCODER_SIZE,
        weight_decay="auto",
    )
    with (project / "reports/labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    truth = [is_flipped[row["path"]] for row in rows]
    doubts = [float(row["doubt"]) for row in rows]
    print(
        f"- Clothing with {sum(is_flipped.values())} labels flipped: AUROC "
        f"{metrics.roc_auc_score(truth, doubts):.3f}, and {sum(doubts):.0f} are estimated."
    )
    _print_precision_and_recall("fitgap", truth, [row["flagged"] == "True" for row in rows])
    names, flagged = _run_cleanlab(project)
    _print_precision_and_recall("cleanlab", [is_flipped[name] for name in names], flagged)


def _write_flipped_manifest(clothing: Path, manifest: Path) -> dict[str, bool]:
    """Writes a manifest with some wrong labels, and returns which paths have them."""
    files = sorted(clothing.glob("*/*/*.jpg"))
    classes, true_labels = np.unique([file.parent.name for file in files], return_inverse=True)
    rng = np.random.default_rng(0)
    is_flipped = rng.random(len(files)) < FLIP_PROBABILITY
    wrong_labels = (true_labels + rng.integers(1, len(classes), len(files))) % len(classes)
    labels = classes[np.where(is_flipped, wrong_labels, true_labels)]
    rows = [{"path": file, "label": label} for file, label in zip(files, labels, strict=True)]
    write_csv(manifest, ["path", "label"], rows)
    return dict(zip(map(str, files), is_flipped.tolist(), strict=True))


def _run_cleanlab(project: Path) -> tuple[list[str], list[bool]]:
    """Gives cleanlab the study's held-out predictions. Returns the images' names and its flags."""
    # Only this case needs cleanlab installed.
    from cleanlab.filter import find_label_issues

    study = StudyResults.load(project / "models/study")
    held_out = [(result, "validation") for result in study.checks]
    held_out.append((study.require_delivered(), "test"))
    rows, labels, logits = [], [], []
    for result, split in held_out:
        predictions, split_logits = result.predictions(split), result.scores(split)
        if split_logits is not None:
            rows.append(predictions["row"])
            labels.append(predictions["label"])
            logits.append(split_logits)
    probabilities = softmax(np.concatenate(logits), axis=1)
    flagged = find_label_issues(np.concatenate(labels), probabilities, n_jobs=1)
    with paths.use_project(project):
        names = Partition.load().dataset.names
    return [names[row] for row in np.concatenate(rows)], flagged.tolist()


def _print_precision_and_recall(name: str, truth: list[bool], flagged: list[bool]) -> None:
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, flagged, average="binary"
    )
    print(f"  - {name}: precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}", flush=True)
