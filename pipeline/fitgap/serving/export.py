"""`fitgap export`: a delivered model as one ONNX file, from an image's bytes to probabilities."""

import contextlib
import io
import json
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fitgap.errors import UserError
from fitgap.models.encoder import Encoder, fed_network
from fitgap.models.outputs import probabilities
from fitgap.serving.classifier import Classifier
from fitgap.serving.scaling import grey, scaled
from fitgap.utils.console import quiet_loggers
from fitgap.utils.formatting import value

OPSET = 18


class Whole(nn.Module):
    """What `Classifier.prepare` and `Classifier.predict` do, in operations that ONNX has."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.study, self.recipe = classifier.study, (recipe := classifier.recipe)
        self.features: nn.Module = nn.Identity()
        if recipe.uses_encoder:
            shape, size = self.study.input_shape, recipe.encoder_size
            fed = fed_network(recipe.features, size, shape, classifier.of_format_1)
            self.features = Encoder(*fed, recipe.layers == "middle")
        self.front, self.network = classifier.front, classifier.network
        for layer in list(filter(parametrize.is_parametrized, self.network.modules())):
            for name in list(layer.parametrizations):  # type: ignore[arg-type]
                weight = getattr(layer, name).detach()
                parametrize.remove_parametrizations(layer, name, leave_parametrized=False)
                setattr(layer, name, nn.Parameter(weight))

    def forward(self, image: Tensor) -> Tensor:
        shape = self.study.input_shape
        pixels = scaled(image[0].permute(2, 0, 1).float(), shape, self.study.preparation.resize)
        pixels = grey(pixels) if shape[2] == 1 else pixels
        if (smaller := self.recipe.input_shape(shape)) != shape:
            pixels = scaled(pixels, smaller, "stretch")
        scores = self.network(self.front(self.features(pixels.permute(1, 2, 0)[None].byte())))
        return probabilities(self.recipe.loss, scores / self.study.temperature)


def _refuse_what_cannot_be(classifier: Classifier) -> None:
    recipe = classifier.recipe
    reasons = {
        "it was trained on generated points, not on images": not classifier.takes_images,
        f"loss: {recipe.loss} gives no probabilities. Use cross_entropy or logistic": (
            not recipe.gives_probabilities
        ),
        f"features: {recipe.features} runs in Python. Use pixels or an encoder": (
            recipe.features != "pixels" and not recipe.uses_encoder
        ),
    }
    for reason in filter(reasons.__getitem__, reasons):
        raise UserError(f"The study {classifier.study.name} cannot be exported: {reason}.")


def export(study: Path, file: Path) -> str:
    """Returns what to tell the user."""
    if file.suffix.lower() != ".onnx" or not file.parent.is_dir():
        raise UserError(f"{file} should end in .onnx, and lie in a folder that exists.")
    classifier = Classifier.load(study)
    _refuse_what_cannot_be(classifier)
    whole, size = Whole(classifier).eval(), torch.export.Dim.DYNAMIC
    with (
        classifier.code.imported(),
        warnings.catch_warnings(action="ignore"),
        quiet_loggers("torch", "torch.onnx", "onnxscript", "onnx_ir"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            program = torch.onnx.export(
                whole,
                (torch.zeros(1, 37, 53, 3, dtype=torch.uint8),),
                input_names=["image"],
                output_names=["probabilities"],
                dynamic_shapes=({1: size, 2: size},),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(
                f"The study {classifier.study.name} cannot be exported: its network does something "
                f"that ONNX cannot hold, such as branching on a value. ({cause})"
            ) from None
    assert program is not None
    model, deep = program.model_proto, classifier.study.preparation.pixel_range
    for axis, name in ((1, "height"), (2, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    # The exporter notes the source line of each step, with this machine's paths.
    for part in (*model.graph.node, *model.graph.value_info, *model.graph.initializer, model.graph):
        del part.metadata_props[:]
    model.metadata_props.add(key="classes", value=json.dumps(classifier.classes))
    file.write_bytes(model.SerializeToString())
    return (
        f"Wrote {file} ({file.stat().st_size / 1e6:,.1f} MB) from the study {study.name}. "
        "Give `image` an upright image's RGB bytes, shaped (1, height, width, 3)."
        + f" Map deeper pixels to bytes first, with {value(deep)} as black and white."
        * bool(deep)
    )
