"""The settings of training, and the two recipes that supply their defaults."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import torch

from opscorrect.choices import ENCODER_NAMES, FILTER_ENCODER
from opscorrect.datasets.samplers import SAMPLERS
from opscorrect.devices import has_fast_bfloat16
from opscorrect.errors import InputError, format_names
from opscorrect.model.default import FilterSCBD, ImageSCBD, TableSCBD
from opscorrect.model.encoders import ENCODERS
from opscorrect.model.filters import FilterBank
from opscorrect.model.scbd import SCBD, PaperSCBD

CELLS_PER_TARGET = 16
_WARMUP_FRACTION = 0.05
_LARGE_SCREEN_CELL_COUNT = 1_000_000
_LARGE_BATCH_SIZE = 2048
_MIN_STEP_COUNT = 100
MIN_FILTER_CELL_COUNT = 100_000
"""In a smaller screen the labels are too weak to teach filters, so by default none are trained."""
_MAX_FILTER_EPOCH_COUNT = 2
_FILTER_COUNT = 64
_LARGE_FILTER_COUNT = 128  # For a large screen on a GPU.
_OPTION_RANGES = {
    "alpha": (0, math.inf),
    "learning_rate": (1e-12, math.inf),
    "batch_size": (2 * CELLS_PER_TARGET, 16_384),
    "steps": (0, 10**8),
    "seed": (0, 2**32),
}


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators inside the block, and restore their states after it."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Recipe:
    """The settings that determine what a run learns from its cells.

    Attributes
    ----------
    name
        `default` or `paper`. It selects the model, and the defaults of the other fields.
    encoder
        The architecture of the trained backbone.
    sampler
        How the cells of a batch are drawn: `epochs`, `genes`, `wells` or `pid`.
    alpha
        The weight of the invariance term, or `auto`.
    batch_size
        The number of cells in a step, 16 for each class that is drawn.
    learning_rate
        The peak learning rate of AdamW.
    annealed
        Whether the learning rate has a warm-up and a cosine decay, or is constant.
    weight_decay
        The weight decay of AdamW.
    steps
        The planned number of optimizer steps. With 0, the default recipe uses its fixed features alone.
    seed
        The seed of the initial weights, the batches and the held-out split.
    early_stopping
        Whether training stops when the held-out cells show that the network adds no signal.
    covariates
        The variables whose effects are removed: `crowding`, or numeric columns of the cell table.
    pretrained
        The Hugging Face id or the directory of a frozen encoder whose outputs are added to the fixed features.
    architecture
        The version of the default model: 1 in runs of formats 1 and 2, and otherwise 2.
    filter_count
        The number of filters of the encoder `filters`, and otherwise 0.
    """

    name: str
    encoder: str
    sampler: str
    alpha: float | str
    batch_size: int
    learning_rate: float
    annealed: bool
    weight_decay: float = 0.01
    steps: int = 1
    seed: int = 0
    early_stopping: bool = False
    covariates: tuple[str, ...] = ()
    pretrained: str | None = None
    architecture: int = 2
    filter_count: int = 0

    def __post_init__(self) -> None:
        for option, value, choices in (("encoder", self.encoder, ENCODER_NAMES), ("sampler", self.sampler, SAMPLERS)):
            if value not in choices:
                raise InputError(f"--{option} must be one of {format_names(choices)}, not {value}.")
        for option, (low, high) in _OPTION_RANGES.items():
            number = getattr(self, option)
            if option == "alpha" and number == "auto":
                continue
            if not (isinstance(number, int | float) and low <= number <= high and math.isfinite(number)):
                allowed = f"from {low:,} to {high:,}" if math.isfinite(high) else f"of {low} or more"
                raise InputError(f"--{option.replace('_', '-')} must be a number {allowed}, not {number}.")
        if self.batch_size % CELLS_PER_TARGET:
            raise InputError(f"--batch-size must be a multiple of {CELLS_PER_TARGET}, not {self.batch_size}.")
        default_only_options = {
            "--alpha auto": self.alpha == "auto",
            f"--encoder {FILTER_ENCODER}": self.encoder == FILTER_ENCODER,
            "--steps 0": not self.steps,
            "--covariate": self.covariates,
            "--pretrained": self.pretrained,
        }
        for option, is_set in default_only_options.items():
            if is_set and self.name == "paper":
                raise InputError(f"{option} is part of the default recipe, so it cannot be used with --recipe paper.")

    def build_model(self, channel_count: int, size: int, device: torch.device) -> SCBD:
        """Build an untrained model. For a table, `channel_count` is its number of features and `size` is 0."""
        model: SCBD
        with use_seed(self.seed, device):
            if not size:
                model = TableSCBD(channel_count)
            elif self.name == "paper":
                model = PaperSCBD(channel_count, size, self.encoder)
            elif self.encoder == FILTER_ENCODER:
                bank = FilterBank(channel_count, size, self.filter_count)
                model = FilterSCBD(channel_count, size, bank, self.architecture, bool(self.pretrained))
            else:
                backbone = ENCODERS[self.encoder](channel_count, size)
                model = ImageSCBD(channel_count, size, backbone, self.architecture, bool(self.pretrained))
        model.autocast = has_fast_bfloat16(device)
        return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def fixed_alpha(self) -> float | None:
        """`alpha` as a number, or None if it is `auto`."""
        return None if self.alpha == "auto" else float(self.alpha)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the step with the zero-based index `step`."""
        if not self.annealed:
            return self.learning_rate
        warmup_factor = min(1, (step + 1) / (_WARMUP_FRACTION * self.steps))
        return self.learning_rate * warmup_factor * (1 + math.cos(math.pi * step / self.steps)) / 2


RECIPES = {
    "default": Recipe("default", "small", "wells", "auto", 512, 3e-3, annealed=True),
    "paper": Recipe("paper", "resnet18", "genes", 1.0, 2048, 1e-4, annealed=False),
}
_FILTER_RECIPE = Recipe("default", FILTER_ENCODER, "epochs", "auto", _LARGE_BATCH_SIZE, 1.5e-2, annealed=True)


def choose_recipe(
    name: str, cell_count: int, /, *, has_images: bool = False, uses_gpu: bool = False, **overrides: object
) -> Recipe:
    """Adapt the recipe `name` to a screen of `cell_count` usable cells. Overrides that are None are ignored.

    With `has_images`, the default recipe trains filters, unless `overrides` names another encoder.
    """
    if name not in RECIPES:
        raise InputError(f"--recipe must be one of {format_names(RECIPES)}, not {name}.")
    recipe = RECIPES[name]
    is_large = cell_count > _LARGE_SCREEN_CELL_COUNT
    if is_large:
        recipe = replace(recipe, batch_size=_LARGE_BATCH_SIZE)
    if name == "default" and has_images and overrides.get("encoder") in (None, FILTER_ENCODER):
        filter_count = _LARGE_FILTER_COUNT if is_large and uses_gpu else _FILTER_COUNT
        recipe = replace(_FILTER_RECIPE, filter_count=filter_count)
    settings = {field.name: overrides[field.name] for field in fields(Recipe) if overrides.get(field.name) is not None}
    recipe = replace(recipe, **settings)  # type: ignore[arg-type]
    if "steps" in settings:
        return recipe
    # The number of epochs falls with the size of the screen: 6 for 50,000 cells, and 1.3 for 26 million.
    drawn_cell_count = 300_000 * (cell_count / 50_000) ** 0.75
    if recipe.filter_count:
        drawn_cell_count = min(drawn_cell_count, _MAX_FILTER_EPOCH_COUNT * cell_count)
    step_count = max(_MIN_STEP_COUNT, math.ceil(drawn_cell_count / recipe.batch_size))
    if recipe.filter_count and cell_count < MIN_FILTER_CELL_COUNT:
        step_count = 0
    return replace(recipe, steps=step_count, early_stopping=name == "default")
