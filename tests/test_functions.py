"""The module that is stored for a function given to `fitgap.study`."""

from torch import nn

from fitgap.api import functions
from fitgap.config import user_code

shift = 1000


def test_a_local_class_keeps_what_it_took_from_the_enclosing_function():
    factor, shift, base, number = 3, 2, 10, int

    class Scale:
        start = base + 1

        def __init__(self, factor: number = 2 * factor, *, shift=shift, layer=nn.Identity()):  # noqa: B008
            self.value = layer(self.start + factor + shift)

        @staticmethod
        def sign(negative=factor > 0):
            return -1 if negative else 1

    def transform(values: number):
        return Scale.sign() * Scale().value * values

    reference = functions.register(transform)
    with user_code.StoredCode(user_code.project_files(reference)).imported():
        stored_function = user_code.load_function(reference)
    assert stored_function is not transform
    assert stored_function(2) == transform(2) == -38
