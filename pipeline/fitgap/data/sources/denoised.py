"""A task made from any images: tell each from a copy that was made noisy, then denoised."""

import dataclasses

import numpy as np

from fitgap.data.dataset import Dataset
from fitgap.data.identity import identities


def real_or_denoised(source: Dataset, noise: float) -> Dataset:
    copies = np.stack(
        [
            _denoised_copy(pixels, int(key), noise)
            for pixels, key in zip(source.inputs, source.identities, strict=True)
        ]
    )
    return dataclasses.replace(
        source,
        title=f"{source.title}, real or denoised",
        classes=["real", "denoised"],
        inputs=np.concatenate([source.inputs, copies]),
        labels=np.repeat([0, 1], len(source)),
        identities=np.concatenate([source.identities, identities(copies)]),
        given=np.tile(source.given, 2),
        names=[*source.names, *(f"{name} (denoised)" for name in source.names)],
        # A copy shares its original's key, so the pair stays on one side.
        groups=np.tile(source.split_keys, 2),
        soft_labels=None,
        originals=None,
        thumbnails=None,
        uncorrected=None,
    )


def _denoised_copy(pixels: np.ndarray, seed: int, noise: float) -> np.ndarray:
    """Gaussian noise, then a Wiener filter over 3 x 3 pixels that knows the noise's variance."""
    # Every run of the source stage imports this module, and SciPy is slow to import.
    from scipy.ndimage import uniform_filter

    noisy = pixels / 255 + np.random.default_rng(seed).normal(0, noise, pixels.shape)
    mean = uniform_filter(noisy, (3, 3, 1))
    variance = uniform_filter(noisy**2, (3, 3, 1)) - mean**2
    signal_share = 1 - noise**2 / np.maximum(variance, noise**2)
    return np.rint(255 * (mean + signal_share * (noisy - mean)).clip(0, 1)).astype(np.uint8)
