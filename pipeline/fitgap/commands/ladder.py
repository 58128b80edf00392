"""Which studies suit the images and the budget, and roughly how long they take."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fitgap.commands.pace import SIDE, Pace
from fitgap.commands.survey import Survey

# Whole numbers of the encoder's patches.
ENCODER_SIZES = (224, 168, 112, 56)
# With no budget, on a CPU: the largest side at which all images have at most this many pixels.
USUAL_PIXELS = 1.1e8
BASELINE_SIDE = 32
# With fewer images in all, or of one class, a single validation set is too noisy to choose by.
FEW_IMAGES, FEW_OF_A_CLASS, FOLDS = 2000, 50, 5
BASELINE_FOLDS = 3
FEWEST_TO_NEST, FEW_GROUPS = 20, 25
UNEVEN_RATIO = 3
# The convnet sees about this many images in all, whatever their number.
CONVNET_IMAGES, CONVNET_EPOCHS = 45_000, (2, 15)
CURES_AN_IMAGE = 0.6
TUNED_BLOCKS, TUNED_EPOCHS, TUNED_DECAYS = 2, 4, (0, 1000, 100_000)


@dataclass(frozen=True)
class Ladder:
    survey: Survey
    pace: Pace
    # None without an encoder.
    encoder_size: int | None
    convnet: bool = True
    may_nest: bool = True
    may_fold: bool = True
    fine_tunes: bool = False
    cures: bool = True

    @property
    def cured(self) -> list[str]:
        """The studies that are likely to win. Only a GPU makes fine-tuning's cures cheap."""
        top = "encoder" if self.encoder_size else "convnet" if self.convnet else "pixels"
        return [top, *["fine-tuned"] * self.pace.has_gpu] * self.cures

    @property
    def image_size(self) -> int:
        return min(self.encoder_size or 2 * BASELINE_SIDE, self.survey.side)

    @property
    def balanced(self) -> bool:
        """A rare class is then too rare to count in a plain error."""
        counts = self.survey.counts
        return sum(counts) / len(counts) >= UNEVEN_RATIO * min(counts) or (
            max(counts) >= UNEVEN_RATIO * (sum(counts) - max(counts)) / (len(counts) - 1)
            and max(counts) > sum(counts) / 2
        )

    @property
    def has_few_groups(self) -> bool:
        return (self.survey.groups or FEW_GROUPS) < FEW_GROUPS

    @property
    def folds(self) -> int | None:
        counts = self.survey.counts
        few = sum(counts) < FEW_IMAGES or min(counts) < FEW_OF_A_CLASS or self.has_few_groups
        return (
            min(FOLDS, max(2, self.survey.groups or FOLDS))
            if few and self.may_fold and not self.survey.has_validation
            else None
        )

    @property
    def nested(self) -> bool:
        """A fifth of so few images would test next to nothing, so each takes its turn."""
        survey = self.survey
        few = FEWEST_TO_NEST <= survey.images < FEW_IMAGES or self.has_few_groups
        return bool(self.folds) and few and self.may_nest and not survey.has_test

    def splits(self, folds: int) -> int:
        return 1 + bool(self.folds) * (1 + folds + self.nested * folds * (1 + folds))

    @property
    def convnet_epochs(self) -> int:
        least, most = CONVNET_EPOCHS
        return max(
            least,
            min(
                most,
                round(
                    CONVNET_IMAGES / sum(self.survey.counts) / self.splits(BASELINE_FOLDS) ** 0.5
                ),
            ),
        )

    @property
    def seconds(self) -> float:
        """Each kind of work as a multiple of the encoder's, from timings on two cores."""
        count, unit = self.survey.images, self.pace.seconds
        few, many, has_encoder = (
            self.splits(BASELINE_FOLDS),
            self.splits(FOLDS),
            bool(self.encoder_size),
        )
        studies = 1 + self.convnet + has_encoder + self.fine_tunes
        stacks = few * (1 + self.convnet) + 3 * many * has_encoder
        decoding = count * (0.002 + 1.5 * self.survey.seconds_to_decode / (os.cpu_count() or 1))
        # Each stack runs the frozen blocks over its images, and then trains its members.
        tuning = 12 * self.fine_tunes * (0.7 * few if self.folds else 1)
        passes = ((self.encoder_size or 0) / SIDE) ** 2 * (1 + tuning)
        solving = 0.03 * few + 0.06 * many * has_encoder + 0.2
        convnets = 0.01 * self.convnet * self.convnet_epochs * few
        curing = self.cures * (self.folds or 1) * (3 + CURES_AN_IMAGE * count * unit)
        work = count * unit * (passes + solving + convnets) + curing
        return 15 + 12 * studies + 0.4 * stacks + decoding + work


def _from_rich_to_poor(survey: Survey, pace: Pace) -> Iterator[Ladder]:
    if pace.failure:
        ladder = Ladder(survey, pace, None)
    else:
        # Enlarging small images helps the encoder only so far.
        sizes = [side for side in ENCODER_SIZES if side <= max(SIDE, 2 * survey.side)]
        yield Ladder(survey, pace, sizes[0], fine_tunes=True)
        yield from (Ladder(survey, pace, side) for side in sizes[:-2])
        ladder = Ladder(survey, pace, SIDE)
    yield ladder
    yield (ladder := replace(ladder, convnet=False))
    yield (ladder := replace(ladder, cures=False))
    yield (ladder := replace(ladder, may_nest=False))
    yield (ladder := replace(ladder, may_fold=False))
    if ladder.encoder_size:
        yield replace(ladder, encoder_size=ENCODER_SIZES[-1])


def choose(survey: Survey, pace: Pace, minutes: float | None) -> Ladder:
    """With no budget, the choice depends on the images alone, and on whether there is a GPU."""
    ladders = list(_from_rich_to_poor(survey, pace))
    if minutes is not None:
        return next((one for one in ladders if one.seconds <= 60 * minutes), ladders[-1])
    if pace.has_gpu:
        return ladders[0]
    return next(
        one
        for one in ladders
        if not one.fine_tunes
        and ((side := one.encoder_size or 0) <= SIDE or survey.images * side**2 <= USUAL_PIXELS)
    )
