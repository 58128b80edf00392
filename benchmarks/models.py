"""The pretrained models: their errors beside published ones, the small model, and their cost."""

import json
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from benchmarks import published, work
from benchmarks.timing import Timing, format_cost, print_comparison, time_command, time_module
from fitgap.config import paths
from fitgap.config.recipe import DEFAULT_ENCODER, DEFAULT_ENCODER_SIZE
from fitgap.data.partition import Partition
from fitgap.models.devices import cpu_has_bfloat16, encodes_in_bfloat16
from fitgap.models.encoder import Encoder
from fitgap.models.features import IMAGES_PER_CALL, IMAGES_PER_THREAD, build_extractor
from fitgap.serving.classifier import Classifier
from fitgap.serving.export import export
from fitgap.utils.files import read_json
from fitgap.utils.formatting import percent

NUM_TIMED_IMAGES = 64
NUM_COMPARED_IMAGES = 400
NUM_MANY_PHOTOS = 20_000


def fit_published(root: Path, *folders: Path) -> None:
    """Runs `fitgap fit` with a random split on each data set of `published.SOURCES`."""
    for name, folder in zip(published.SOURCES, folders, strict=True):
        fit(name, folder, root)


def fit(name: str, folder: Path, root: Path, *options: str) -> Path:
    """Prints the claim and each study's own error, and returns the project."""
    source, project = published.SOURCES[name](folder, root), root / f"{name}-study"
    arguments = (source, "--into", project, "--set", "split.by: random", *options)
    timing = time_command("fitgap", "fit", *arguments, cwd=root)
    summary = read_json(project / "reports/summary.json")
    metrics = read_json(project / "reports/metrics.json")
    errors = ", ".join(f"{study} {percent(row['claimed_error'])}" for study, row in metrics.items())
    print(
        f"- {name}: {summary['metric']} **{percent(summary['error'])}** "
        f"({percent(summary['error_low'])} to {percent(summary['error_high'])}), delivering "
        f"{summary['study']}. {errors}. {format_cost([timing])}",
        flush=True,
    )
    return project


def small_model(root: Path, clothing: Path, coffee: Path) -> None:
    """Compares the small model with the attention head, both as ONNX files."""
    for name, folder in (("clothing", clothing), ("coffee", coffee)):
        compare_exports(fit(name, folder, root, "--small"), root)


def compare_exports(project: Path, root: Path) -> None:
    with paths.use_project(project):
        images = np.array(Partition.load().dataset.inputs[:NUM_TIMED_IMAGES])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    timings = {}
    for study in ("attention", "small"):
        file = root / f"{study}.onnx"
        export(project / paths.MODELS / study, file)
        session = onnxruntime.InferenceSession(file, options)
        session.run(None, {"image": images[:1]})
        start = time.process_time()
        for image in images:
            session.run(None, {"image": image[None]})
        title = f"{study}, {file.stat().st_size / 1e6:.1f} MB"
        timings[title] = [Timing((time.process_time() - start) / len(images))]
    print_comparison("One image through ONNX Runtime on one thread", timings)


class EmulatedBfloat16(TorchFunctionMode):
    """Does what a CPU's bfloat16 instructions do: rounded operands, and sums in float32.

    PyTorch's own emulation takes seconds for each image.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (F.linear, F.conv2d, F.scaled_dot_product_attention):
            return function(*args, **kwargs or {})
        operands = [arg.bfloat16().float() if torch.is_tensor(arg) else arg for arg in args]
        with torch.autocast("cpu", enabled=False):
            return function(*operands, **kwargs or {}).bfloat16()


def precision(root: Path, project: Path) -> None:
    """Compares a project's attention model in both precisions, and its encoder with timm."""
    with paths.use_project(project):
        partition = Partition.load()
    rows = np.random.default_rng(0).permutation(len(partition.dataset))[:NUM_COMPARED_IMAGES]
    images = np.array(partition.dataset.inputs[rows])
    classifier = Classifier.load(project / paths.MODELS / "attention")
    recipe = classifier.recipe

    @torch.no_grad()
    def predict(bfloat16: bool) -> torch.Tensor:
        shape, size = images.shape[1:], recipe.encoder_size
        encoder = Encoder.load(recipe.features, size, shape, "tokens", bfloat16=bfloat16)
        with EmulatedBfloat16() if bfloat16 and not cpu_has_bfloat16() else nullcontext():
            tokens = [encoder(batch) for batch in torch.tensor(images).split(IMAGES_PER_THREAD)]
        return classifier.network(classifier.input_layer(torch.cat(tokens)))

    exact, rounded = predict(bfloat16=False), predict(bfloat16=True)
    print(
        f"- The same label in both precisions: {(exact.argmax(1) == rounded.argmax(1)).sum()} of "
        f"{len(rows)}. The logits differ by at most {(exact - rounded).abs().max():.2g}.",
        flush=True,
    )

    size, bfloat16 = recipe.encoder_size, encodes_in_bfloat16(recipe, "cpu")
    network = timm.create_model(recipe.features, pretrained=True, num_classes=0, img_size=size)
    batch, extract = (
        torch.randn(IMAGES_PER_CALL, 3, size, size),
        build_extractor(recipe, "cpu", bfloat16=bfloat16),
    )
    runs = {
        "timm in float32": torch.inference_mode()(lambda: network.eval()(batch)),
        "fitgap in " + ("bfloat16" if bfloat16 else "float32"): lambda: extract(
            images[:IMAGES_PER_CALL]
        ),
    }
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    for _ in range(4):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            timings[name].append(Timing(time.perf_counter() - start))
    # The first round warms up.
    print_comparison("The encoder", {name: rounds[1:] for name, rounds in timings.items()})


def many_photos(root: Path, clothing: Path) -> None:
    """Measures the memory in which an attention head trains on 20,000 photos."""
    photos = sorted(clothing.rglob("*.jpg"))
    for number in range(NUM_MANY_PHOTOS):
        photo, shift = photos[number % len(photos)], 10 * (number // len(photos))
        image = Image.open(photo).resize((DEFAULT_ENCODER_SIZE + shift,) * 2)
        path = root / "photos" / photo.parent.name / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.crop((0, 0, DEFAULT_ENCODER_SIZE, DEFAULT_ENCODER_SIZE)).save(path)

    project = work.make_project(root / "project", {})
    study = {"features": DEFAULT_ENCODER, "head": "attention", "epochs": 1}
    params = {
        "data": {"source": str(root / "photos")},
        "split": {"by": "random", "siblings": "ignore"},
        "studies": {"study": study | {"sweep": {"weight_decay": [0.1, 10, 50]}}},
    }
    (project / paths.PARAMS).write_text(json.dumps(params))
    for stage in ("source", "download", "split"):
        print(f"- {stage}: {format_cost([work.time_stage(stage, project)])}", flush=True)
    print(f"- train: {format_cost([time_module('benchmarks.ours.tokens', cwd=project)])}")
