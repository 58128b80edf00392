"""A model is given a picture as training saw it, on whichever scale it comes, or refuses it."""

import numpy as np
import pytest

from fitgap.config.params import DataConfig, Preprocessing
from fitgap.data import scaling, sources
from fitgap.data.images import UnreadableImageError
from fitgap.data.sources.collection import Collection, Entry
from fitgap.errors import UserError
from support import fashion

PICTURES = {
    "full": fashion(train=40, test=0, size=16).inputs,
    "dull": fashion(train=40, test=0, size=16).inputs // 4 + 90,
    "dark": fashion(train=40, test=0, size=16).inputs // 6,
}
STANDARD = {
    "bytes": lambda pixels: pixels,
    "0 to 1": lambda pixels: pixels.astype(np.float32) / 255,
    "0 to 255": lambda pixels: pixels.astype(np.float32),
    "int16": lambda pixels: pixels.astype(np.int16),
    "int32": lambda pixels: pixels.astype(np.int32),
}
UNUSUAL = {
    "normalised": lambda pixels: (pixels / 255 - 0.485) / 0.229,
    "-1 to 1": lambda pixels: pixels / 127.5 - 1,
    "12 bits": lambda pixels: pixels.astype(np.uint16) * 16,
}


def decode(arrays, **keys):
    """Returns the bytes that training makes of these images, and the rule that it stores."""
    entries = [Entry(str(row), "ab"[row % 2]) for row in range(len(arrays))]
    collection = Collection(entries, array_reader=lambda name: arrays[int(name)])
    dataset = sources.read_collection(collection, DataConfig(source="arrays", **keys), "arrays")
    stored = Preprocessing(**dataset.preprocessing.model_dump(mode="json"))
    return dataset.inputs[np.argsort(list(map(int, dataset.names)))], stored


def rescale(arrays, preprocessing):
    return np.array([scaling.rescale(pixels, preprocessing) for pixels in arrays], int)


@pytest.mark.parametrize("contrast", PICTURES)
@pytest.mark.parametrize("trained_on", STANDARD)
def test_every_standard_scale_gives_the_bytes_of_training(trained_on, contrast):
    pictures = PICTURES[contrast]
    inputs, preprocessing = decode(STANDARD[trained_on](pictures))
    for name, convert in STANDARD.items():
        assert abs(rescale(convert(pictures), preprocessing) - inputs).max() <= 1, name
    assert abs(rescale(pictures * 0.999, preprocessing) - inputs).max() <= 2


@pytest.mark.parametrize("trained_on", STANDARD)
@pytest.mark.parametrize("given", UNUSUAL)
def test_a_model_of_a_standard_scale_refuses_others(trained_on, given):
    _, preprocessing = decode(STANDARD[trained_on](PICTURES["full"]))
    with pytest.raises(UnreadableImageError, match="but the model was trained on"):
        rescale(UNUSUAL[given](PICTURES["full"][:1]), preprocessing)


@pytest.mark.parametrize("trained_on", UNUSUAL)
def test_a_model_of_an_unusual_scale_takes_only_that(trained_on):
    pictures = PICTURES["full"]
    inputs, preprocessing = decode(UNUSUAL[trained_on](pictures))
    assert np.array_equal(rescale(UNUSUAL[trained_on](pictures), preprocessing), inputs)
    assert rescale(UNUSUAL[trained_on](pictures // 2 + 128), preprocessing).any()
    for given in ("bytes", "0 to 1"):
        with pytest.raises(UnreadableImageError, match="normalised exactly as its training images"):
            rescale(STANDARD[given](pictures[:1]), preprocessing)


def test_a_given_range_puts_files_on_any_scale():
    pictures = PICTURES["dull"]
    inputs, preprocessing = decode(UNUSUAL["-1 to 1"](pictures), pixel_range=[-1, 1])
    assert np.array_equal(inputs, pictures)
    assert np.array_equal(rescale(pictures, preprocessing), pictures)


def test_two_scales_in_one_data_set_are_joined_or_refused():
    first, rest = PICTURES["dull"][:30], PICTURES["dull"][30:]
    assert np.array_equal(decode([*first / 255, *rest])[0], PICTURES["dull"])
    with pytest.raises(UserError, match="30 images have values of 0 to 1, and 10 of 0 to 255"):
        decode([*first / 255, *rest / 1])
    with pytest.raises(UserError, match="some images have 8 bits, and others are floats"):
        decode([*UNUSUAL["normalised"](first), *rest])


def test_rare_bright_images_and_small_bright_spots_are_not_clipped():
    scans = np.tile(UNUSUAL["12 bits"](PICTURES["full"]), (1, 4, 4, 1))
    scans[0, :8], scans[0, 8:16] = 12_000, 20_000
    scans[1, 0, :2, 0] = 40_000, 65_000
    inputs, preprocessing = decode(scans)
    levels = [inputs[2:].max(), *inputs[0, [0, 8], 0, 0], *inputs[1, 0, :2, 0]]
    assert (np.diff(np.array(levels, int)) > 5).all()
    assert len(np.unique(inputs[2:])) > 128
    assert np.array_equal(rescale(scans, preprocessing), inputs)


def test_a_stored_rule_keeps_its_keys_and_its_answers():
    stored = {"resize": "pad", "pixel_range": (0, 4096), "reduced_jpegs": False}
    assert Preprocessing(**stored).model_dump() == stored
    assert np.array_equal(rescale(PICTURES["full"], Preprocessing(**stored)), PICTURES["full"])
