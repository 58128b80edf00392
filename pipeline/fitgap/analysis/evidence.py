"""What a diagnosis may read, and what it gives. Evidence holds no test result."""

from dataclasses import dataclass, field

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.uncertainty import Change
from fitgap.config.recipe import Recipe


@dataclass(frozen=True)
class Point:
    """One setting's results, as means over its seeds and folds."""

    recipe: Recipe
    train_images: int
    # Against the labels that it was fitted on, and against the true ones.
    train_error: float
    train_error_clean: float
    validation: Mistakes
    validation_loss: float
    # Validation loss by epoch, for one of its trials.
    curve: dict[int, float] = field(default_factory=dict)
    converged: bool = True
    # The share of its training labels that noise made wrong.
    noise_floor: float = 0.0


@dataclass(frozen=True)
class Effect:
    """What a cure did to the validation error."""

    cure: str
    before: Point
    after: Point
    change: Change
    regularises: bool = True


@dataclass(frozen=True)
class Evidence:
    chosen: Point
    # The majority class's mistakes on the same validation images.
    baseline: Mistakes
    class_counts: dict[str, int]
    # Test images, or groups where they come in groups.
    test_units: int
    images: bool = True
    balanced: bool = False
    cross_validated: bool = False
    nested: bool = False
    # The delivered model's training images, where a refit has outgrown train_size.
    refit_images: int | None = None
    bayes_error: float | None = None
    # The chosen setting with the sweep's weakest decay, where decay is swept.
    weakest: Point | None = None
    # The winner on a clearly smaller train_size, where that is swept.
    less_data: Point | None = None
    swept: dict[str, list[float]] = field(default_factory=dict)
    # The names of other settings.
    diverged: list[str] = field(default_factory=list)
    unconverged: list[str] = field(default_factory=list)
    # How many settings the chosen one was picked from.
    contenders: int = 1
    # Keys whose range a search has widened as far as it paid.
    searched: tuple[str, ...] = ()
    # Weight decay's first, then those of any cures.
    effects: tuple[Effect, ...] = ()
    # Whether the study has `cures: true`.
    treated: bool = False
    # The chosen setting with the sweep's strongest decay.
    strongest: Point | None = None
    # The winners on fewer images, the fewest first.
    learning_curve: tuple[Point, ...] = ()
    # Each class's part of the chosen setting's validation error.
    class_mistakes: dict[str, float] = field(default_factory=dict)

    @property
    def metric(self) -> str:
        return "balanced error" if self.balanced else "error"

    def gap(self, point: Point) -> float:
        """Validation less train error, as if the validation labels were as noisy as the others."""
        noise, error = point.noise_floor, point.validation.error
        luck = noise / (len(self.class_counts) - 1)
        return error * (1 - luck) + (1 - error) * noise - point.train_error


@dataclass(frozen=True)
class Finding:
    key: str
    headline: str
    text: str
    advice: str = ""
    # What to write in params.yaml, a key a line.
    change: str = ""
    # Whether the advice is only a rule of thumb.
    untried: bool = True
    # Whether `change` is all of the study, and replaces its lines.
    replaces: bool = False
