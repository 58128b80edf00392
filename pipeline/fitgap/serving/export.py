"""`fitgap export`: a delivered model as one ONNX file, from an image's bytes to probabilities."""

import contextlib
import io
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fitgap.errors import UserError
from fitgap.models.outputs import probabilities
from fitgap.models.pretrained import Encoder
from fitgap.models.resizing import resize_like_pillow, to_grey
from fitgap.serving.classifier import Classifier
from fitgap.utils import formatting
from fitgap.utils.console import quiet_loggers

if TYPE_CHECKING:
    import onnx

ONNX_OPSET = 18
# The image that the exporter traces. Its height and width stay variable in the file.
EXAMPLE_SHAPE = (1, 37, 53, 3)


def export(study_folder: Path, file: Path) -> str:
    """Writes the study's delivered model to an ONNX file, and returns a message for the user."""
    if file.suffix.lower() != ".onnx" or not file.parent.is_dir():
        raise UserError(f"{file} should end in .onnx, and lie in a folder that exists.")
    classifier = Classifier.load(study_folder)
    _check_exportable(classifier)
    model = _convert_to_onnx(classifier)
    _set_metadata(model, classifier.classes)
    file.write_bytes(model.SerializeToString())

    message = (
        f"Wrote {file} ({file.stat().st_size / 1e6:,.1f} MB) from the study {study_folder.name}. "
        "Give `image` an upright image's RGB bytes, shaped (1, height, width, 3)."
    )
    pixel_range = classifier.study.preparation.pixel_range
    if pixel_range:
        levels = formatting.value(pixel_range)
        message += f" Map deeper pixels to bytes first, with {levels} as black and white."
    return message


class ExportableClassifier(nn.Module):
    """`Classifier.prepare` and `Classifier.predict` as one module, in operations that ONNX has."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        study, recipe = classifier.study, classifier.recipe
        self.study, self.recipe = study, recipe
        self.features: nn.Module = nn.Identity()
        if recipe.uses_encoder:
            self.features = Encoder.load(
                recipe.features,
                recipe.encoder_size,
                study.input_shape,
                recipe.layers,
                classifier.is_format_1,
            )
        self.input_layer = classifier.input_layer
        self.network = classifier.network
        _merge_parametrisations(self.network)

    def forward(self, image: Tensor) -> Tensor:
        """Maps RGB bytes (1, height, width, 3) to probabilities (1, classes)."""
        data_shape = self.study.input_shape
        pixels = image[0].permute(2, 0, 1).float()
        pixels = resize_like_pillow(pixels, data_shape, self.study.preparation.resize)
        if data_shape[2] == 1:
            pixels = to_grey(pixels)
        input_shape = self.recipe.input_shape(data_shape)
        if input_shape != data_shape:
            pixels = resize_like_pillow(pixels, input_shape, "stretch")
        batch = pixels.permute(1, 2, 0)[None].byte()
        logits = self.network(self.input_layer(self.features(batch)))
        return probabilities(self.recipe.loss, logits / self.study.temperature)


def _merge_parametrisations(network: nn.Module) -> None:
    """Replaces each fine-tuned weight's start and offset by their sum, in place."""
    for layer in list(filter(parametrize.is_parametrized, network.modules())):
        for name in list(layer.parametrizations):  # type: ignore[arg-type]
            weight = getattr(layer, name).detach()
            parametrize.remove_parametrizations(layer, name, leave_parametrized=False)
            setattr(layer, name, nn.Parameter(weight))


def _check_exportable(classifier: Classifier) -> None:
    recipe = classifier.recipe
    if not classifier.takes_images:
        reason = "it was trained on generated points, not on images"
    elif not recipe.gives_probabilities:
        reason = f"loss: {recipe.loss} gives no probabilities. Use cross_entropy or logistic"
    elif recipe.features != "pixels" and not recipe.uses_encoder:
        reason = f"features: {recipe.features} runs in Python. Use pixels or an encoder"
    else:
        return
    raise UserError(f"The study {classifier.study.name} cannot be exported: {reason}.")


def _convert_to_onnx(classifier: Classifier) -> "onnx.ModelProto":
    module = ExportableClassifier(classifier).eval()
    with (
        classifier.code.imported(),
        warnings.catch_warnings(action="ignore"),
        quiet_loggers("torch", "torch.onnx", "onnxscript", "onnx_ir"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            program = torch.onnx.export(
                module,
                (torch.zeros(EXAMPLE_SHAPE, dtype=torch.uint8),),
                input_names=["image"],
                output_names=["probabilities"],
                dynamic_shapes=({1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},),
                opset_version=ONNX_OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(
                f"The study {classifier.study.name} cannot be exported: its network does something "
                f"that ONNX cannot hold, such as branching on a value. ({cause})"
            ) from None
    assert program is not None
    return program.model_proto


def _set_metadata(model: "onnx.ModelProto", classes: list[str]) -> None:
    """Names the variable axes and the classes, and removes the exporter's own notes."""
    graph = model.graph
    axes = graph.input[0].type.tensor_type.shape.dim
    axes[1].dim_param, axes[2].dim_param = "height", "width"
    # The notes give each operation's source line, with paths of the exporting machine.
    for part in (*graph.node, *graph.value_info, *graph.initializer, graph):
        del part.metadata_props[:]
    model.metadata_props.add(key="classes", value=json.dumps(classes))
