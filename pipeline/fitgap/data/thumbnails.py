"""A caution for an encoder that is shown enlarged thumbnails of larger photos."""

import numpy as np

from fitgap.config.recipe import ENCODER_SIDE, Recipe
from fitgap.data.dataset import Caution, Dataset

NOTABLY_LARGER = 1.5


def cautions(dataset: Dataset, study: str, recipe: Recipe) -> list[Caution]:
    if not recipe.encoder or dataset.originals is None:
        return []
    own, photos = max(dataset.inputs.shape[1:3]), np.median(dataset.originals[:, :2].max(1))
    wanted = int(min(recipe.encoder_size or ENCODER_SIDE, photos))
    text = (
        f"The encoder of {study} is shown {own}-pixel thumbnails, enlarged, though the images have "
        f"about {photos:,.0f} pixels a side. To show it their detail, write in params.yaml, under "
        f"data:\n  image_size: {wanted}"
    )
    return [Caution("thumbnails", text)] * (wanted >= NOTABLY_LARGER * own)
