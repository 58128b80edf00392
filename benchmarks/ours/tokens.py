"""Runs the train stage of the project here, with an encoder whose blocks do nothing.

The tokens have their real size, so the memory is real, and an hour of encoding is saved.
"""

from unittest import mock

from timm.models.vision_transformer import Block

from fitgap.config.parsing import load_params
from fitgap.stages import train

with mock.patch.object(Block, "forward", lambda self, tokens, *_, **__: tokens):
    train.run(load_params(), "study", tracked=False)
