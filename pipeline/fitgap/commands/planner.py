"""Plans the studies that `fitgap fit` writes, from the images, the machine and the time budget."""

import os
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import jinja2
import numpy as np
import torch

from fitgap.commands.postponed import POSTPONED_MARKER
from fitgap.config.params import DataConfig, RunConfig, SplitConfig
from fitgap.config.parsing import parse_params, parse_yaml
from fitgap.config.recipe import DEFAULT_ENCODER, Recipe
from fitgap.data import sources
from fitgap.data.dataset import TEST, VALIDATION, is_imbalanced
from fitgap.errors import UserError
from fitgap.models.devices import encodes_in_bfloat16
from fitgap.models.features import IMAGES_PER_CALL, IMAGES_PER_THREAD, build_extractor
from fitgap.training.durations import TIMED_ENCODER_SIZE, Durations, Speed, SplitSizes, plan_sweeps
from fitgap.training.hardware import choose_device, use_threads

# Sizes in pixels. The encoder's are whole numbers of its 14-pixel patches.
ENCODER_SIZES = (224, 168, 112, 56)
BASE_ENCODER_SIZE = 112
THUMBNAIL_SIZE = 32
# With no budget and no GPU, the encoder gets no more pixels than this, over all the images.
MAX_ENCODED_PIXELS = 1.1e8

# With fewer images, or groups, a single validation set is too noisy to choose by.
MIN_HOLDOUT_IMAGES = 2000
MIN_HOLDOUT_IMAGES_PER_CLASS = 50
MIN_HOLDOUT_GROUPS = 25
MIN_NESTED_IMAGES = 20
ENCODER_FOLDS = 5
OTHER_FOLDS = 3

# The convnet sees about this many images in all, whatever the size of the data set.
CONVNET_IMAGES = 45_000
MIN_CONVNET_EPOCHS, MAX_CONVNET_EPOCHS = 2, 15

# The work around training, in seconds that `Speed.python_factor` scales. A study's is to start its
# process and to draw its figures, a trial's to record it in MLflow, and a file's to look for its
# siblings.
SECONDS_PER_RUN = 16
SECONDS_PER_STUDY = 14
SECONDS_PER_TRIAL = 0.05
SECONDS_PER_FILE = 0.005
CURE_TRIALS_PER_SPLIT = 18
# The loop that `measure_machine` times takes this long where `Speed.python_factor` is 1.
TIMED_LOOP_LENGTH, TIMED_LOOP_SECONDS = 1_000_000, 0.08
TIMED_MATRIX_SIZE = 1024
# Preparing an image takes this many times as long as decoding it alone.
PREPARING_FACTOR = 1.5


@dataclass(frozen=True)
class Survey:
    """What planning needs to know of a source."""

    num_images: int
    # Without the source's own test images.
    class_counts: list[int]
    # Whether the source has these splits of its own.
    has_validation: bool
    has_test: bool
    # The longer edge, in pixels, that three quarters of the images do not exceed.
    image_size: int
    # To decode one image on one core.
    decode_seconds: float = 0
    # The user's groups or, once the images are split, also sets of siblings and runs.
    num_groups: int | None = None
    # The smaller of exactly two classes.
    rarer_class: str | None = None
    # Images that look like segmentation masks, and the pattern that excludes them.
    num_masks: int = 0
    mask_pattern: str | None = None


def survey_source(data: DataConfig) -> Survey:
    """Lists the source once, and refuses one that the pipeline could not read."""
    if data.source in sources.NAMED_SOURCES:
        return _survey_named_source(data)
    inspection = sources.inspect(data)
    entries, masks = inspection.entries, inspection.masks
    # With no test set, the split stage makes the validation set serve as one.
    test_split = TEST if any(entry.split == TEST for entry in entries) else VALIDATION
    non_test = [entry for entry in entries if entry.split != test_split]
    counts = Counter(entry.label for entry in non_test)
    has_two_unequal_classes = len(counts) == 2 and len(set(counts.values())) == 2
    return Survey(
        num_images=len(entries),
        class_counts=list(counts.values()),
        has_validation=any(entry.split == VALIDATION for entry in non_test),
        has_test=len(non_test) < len(entries),
        image_size=int(np.quantile(inspection.sizes or [1], 0.75)),
        decode_seconds=inspection.seconds_per_image,
        num_groups=len({entry.group for entry in non_test if entry.group}) or None,
        rarer_class=counts.most_common()[1][0] if has_two_unequal_classes else None,
        num_masks=len(masks.entries) if masks else 0,
        mask_pattern=masks.pattern if masks else None,
    )


def _survey_named_source(data: DataConfig) -> Survey:
    dataset = sources.read(data)
    if not dataset.is_images:
        raise UserError(f"fit is for images, and {data.source} holds points. Use fitgap init.")
    return Survey(
        num_images=len(dataset),
        class_counts=np.bincount(dataset.labels[dataset.source_splits != TEST]).tolist(),
        has_validation=False,
        has_test=True,
        image_size=max(dataset.inputs.shape[1:3]),
    )


@dataclass(frozen=True)
class Machine:
    """How fast this machine is, and whether it could load the encoder."""

    speed: Speed = field(default_factory=Speed)
    has_gpu: bool = False
    # Why the encoder could not be loaded, or "" if it could.
    encoder_error: str = ""


def measure_machine() -> Machine:
    """Times the three kinds of work in a run: Python, matrix products and the encoder."""
    run = RunConfig()
    use_threads(run.workers)
    device = choose_device(run)
    matrix = torch.ones(TIMED_MATRIX_SIZE, TIMED_MATRIX_SIZE, device=device)
    loop_seconds = _least_seconds(lambda: sum(n * n for n in range(TIMED_LOOP_LENGTH)))
    # `item` waits for a GPU.
    product_seconds = _least_seconds(lambda: (matrix @ matrix)[0, 0].item())
    speed = Speed(
        flops_per_second=2 * TIMED_MATRIX_SIZE**3 / product_seconds,
        python_factor=loop_seconds / TIMED_LOOP_SECONDS,
    )

    has_gpu = device == "cuda"
    # Enough to keep every thread busy, as in training.
    count = min(IMAGES_PER_CALL, IMAGES_PER_THREAD * torch.get_num_threads())
    shape = (IMAGES_PER_CALL if has_gpu else count, TIMED_ENCODER_SIZE, TIMED_ENCODER_SIZE, 3)
    batch = np.zeros(shape, np.uint8)
    try:
        recipe = Recipe(features=DEFAULT_ENCODER, encoder_size=TIMED_ENCODER_SIZE)
        extract = build_extractor(recipe, device, bfloat16=encodes_in_bfloat16(recipe, device))
        encoder_seconds = _least_seconds(lambda: extract(batch)) / len(batch)
    except UserError as error:
        return Machine(speed, has_gpu, encoder_error=str(error))
    return Machine(replace(speed, encoder_seconds=encoder_seconds), has_gpu)


def _least_seconds(function: Callable[[], object]) -> float:
    """The first call warms up, and another program can hold up any one of them."""
    return min(timeit.repeat(function, number=1, repeat=4))


@dataclass(frozen=True)
class Plan:
    """The studies of a params.yaml. Its properties fill in templates/fit.yaml.jinja."""

    survey: Survey
    machine: Machine
    encoder_size: int
    with_fine_tuning: bool = False
    with_convnet: bool = True
    with_cures: bool = True
    allow_nesting: bool = True
    allow_folds: bool = True

    @property
    def image_size(self) -> int:
        """The size at which the images are stored. They are never enlarged for it."""
        return min(self.encoder_size, self.survey.image_size)

    @property
    def studies_with_cures(self) -> list[str]:
        """The studies that are likely to win. Only a GPU makes fine-tuning's cures cheap."""
        if not self.with_cures:
            return []
        studies = ["encoder", "fine-tuned"] if self.machine.has_gpu else ["encoder"]
        if self.machine.encoder_error:
            studies.append("convnet" if self.with_convnet else "pixels")
        return studies

    @property
    def is_imbalanced(self) -> bool:
        return is_imbalanced(self.survey.class_counts)

    @property
    def _has_few_groups(self) -> bool:
        return self.survey.num_groups is not None and self.survey.num_groups < MIN_HOLDOUT_GROUPS

    @property
    def folds(self) -> int | None:
        """The folds of the encoder's study, or None if one validation set is enough."""
        counts = self.survey.class_counts
        is_small = (
            sum(counts) < MIN_HOLDOUT_IMAGES
            or min(counts) < MIN_HOLDOUT_IMAGES_PER_CLASS
            or self._has_few_groups
        )
        if not is_small or not self.allow_folds or self.survey.has_validation:
            return None
        return min(ENCODER_FOLDS, max(2, self.survey.num_groups or ENCODER_FOLDS))

    @property
    def other_folds(self) -> int | None:
        """The folds of the other studies, which are baselines or slow to train."""
        return min(OTHER_FOLDS, self.folds) if self.folds else None

    @property
    def is_nested(self) -> bool:
        """Whether each fold takes a turn as the test set, since a fifth would be too few images."""
        if not self.folds or not self.allow_nesting or self.survey.has_test:
            return False
        is_small = MIN_NESTED_IMAGES <= self.survey.num_images < MIN_HOLDOUT_IMAGES
        return is_small or self._has_few_groups

    @property
    def convnet_epochs(self) -> int:
        """Fewer with more images, and with more splits to train on."""
        num_splits = 1
        if self.folds:
            # Each round of cross-validation trains on the folds, and then refits.
            num_rounds = 1 + self.folds if self.is_nested else 1
            num_splits += num_rounds * (OTHER_FOLDS + 1)
        epochs = round(CONVNET_IMAGES / sum(self.survey.class_counts) / num_splits**0.5)
        return max(MIN_CONVNET_EPOCHS, min(MAX_CONVNET_EPOCHS, epochs))

    def params_text(self, source: str) -> str:
        """Returns the text of params.yaml. `source` is a YAML value."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("fitgap"), trim_blocks=True, keep_trailing_newline=True
        )
        return templates.get_template("fit.yaml.jinja").render(
            plan=self,
            source=source,
            encoder=DEFAULT_ENCODER,
            postponed_marker=POSTPONED_MARKER,
            thumbnail_size=THUMBNAIL_SIZE,
        )

    def estimate_seconds(self) -> float:
        """Returns roughly how long the whole run takes on this machine."""
        survey, sizes = self.survey, self._split_sizes()
        speed, shape = self.machine.speed, (self.image_size, self.image_size, 3)
        durations = Durations(shape, len(survey.class_counts), speed)
        seconds = (
            survey.num_images * PREPARING_FACTOR * survey.decode_seconds / (os.cpu_count() or 1)
        )
        overhead = SECONDS_PER_RUN + survey.num_images * SECONDS_PER_FILE

        params = parse_params(parse_yaml(self.params_text("images").encode()))
        for study in params.studies.values():
            forecast = durations.forecast(study, sizes, survey.num_images, params.outer_fold_count)
            seconds += sum(forecast.values())
            sweeps = plan_sweeps(study, sizes, params.outer_fold_count).values()
            num_trials = len(study.settings) * sum(map(len, sweeps))
            if study.protocol.cures:
                num_trials += CURE_TRIALS_PER_SPLIT * (study.protocol.folds or 1)
            overhead += SECONDS_PER_STUDY + SECONDS_PER_TRIAL * num_trials
        return seconds + overhead * speed.python_factor

    def _split_sizes(self) -> SplitSizes:
        """Returns the approximate sizes of the splits that the pipeline will make."""
        defaults, non_test = SplitConfig(), sum(self.survey.class_counts)
        if not self.survey.has_test and not self.is_nested:
            non_test = round(non_test * (1 - defaults.test))
        validation = round(non_test * defaults.validation)
        return SplitSizes(non_test - validation, validation, self.survey.num_images - non_test)


def choose_plan(survey: Survey, machine: Machine, minutes: float | None) -> Plan:
    """Returns the most thorough plan that fits into `minutes`, or else the cheapest one.

    With no budget the machine's speed plays no part, so the same images get the same plan.
    """
    plans = list(_candidate_plans(survey, machine))
    if minutes is not None:
        if machine.encoder_error:
            # The encoder could not be timed, so it gets a modest size for when it can be loaded.
            modest = (plan for plan in plans if plan.encoder_size == BASE_ENCODER_SIZE)
            plans = [plan for plan in modest if not plan.with_fine_tuning]
        return next((plan for plan in plans if plan.estimate_seconds() <= 60 * minutes), plans[-1])
    if machine.has_gpu:
        return plans[0]
    return next(plan for plan in plans if _suits_a_cpu(plan))


def _suits_a_cpu(plan: Plan) -> bool:
    if plan.with_fine_tuning:
        return False
    size = plan.encoder_size
    return size <= BASE_ENCODER_SIZE or plan.survey.num_images * size**2 <= MAX_ENCODED_PIXELS


def _candidate_plans(survey: Survey, machine: Machine) -> Iterator[Plan]:
    """Yields plans from the most thorough to the cheapest. Each gives up one more thing."""
    # Enlarging small images helps the encoder only up to about twice their size.
    max_size = max(BASE_ENCODER_SIZE, 2 * survey.image_size)
    sizes = [size for size in ENCODER_SIZES if BASE_ENCODER_SIZE <= size <= max_size]
    yield Plan(survey, machine, sizes[0], with_fine_tuning=True)
    for size in sizes[:-1]:
        yield Plan(survey, machine, size)
    plan = Plan(survey, machine, BASE_ENCODER_SIZE)
    yield plan
    plan = replace(plan, with_convnet=False)
    yield plan
    plan = replace(plan, with_cures=False)
    yield plan
    plan = replace(plan, allow_nesting=False)
    yield plan
    plan = replace(plan, allow_folds=False)
    yield plan
    yield replace(plan, encoder_size=ENCODER_SIZES[-1])
