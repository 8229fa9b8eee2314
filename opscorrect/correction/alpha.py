"""The selection rule of `--alpha auto`. It uses only held-out cells of the training environments."""

from collections.abc import Sequence
from dataclasses import dataclass

ALPHAS = (1.0, 4.0, 16.0, 64.0, 256.0)
MIXING_TARGET = 0.98
MIXING_WEIGHT = 1.5
"""The fraction of the signal that is traded for one unit of `knn_mixing`, up to `MIXING_TARGET`."""


@dataclass(frozen=True)
class AlphaTrial:
    """The held-out scores of one alpha: the retained target signal, and `knn_mixing` given the target."""

    alpha: float
    signal: float
    mixing: float


@dataclass(frozen=True)
class AlphaChoice:
    """The selected alpha, a sentence that explains it, and all the trials."""

    alpha: float
    reason: str
    trials: list[AlphaTrial]


def choose_alpha(trials: Sequence[AlphaTrial]) -> AlphaChoice:
    """Select the trial with the highest relative signal plus weighted mixing. A tie goes to the lower alpha."""
    best_signal = max(max(trial.signal for trial in trials), 1e-9)

    def compute_relative_signal(trial: AlphaTrial) -> float:
        return max(trial.signal, 0) / best_signal

    def compute_objective(trial: AlphaTrial) -> tuple[float, float]:
        return compute_relative_signal(trial) + MIXING_WEIGHT * min(trial.mixing, MIXING_TARGET), -trial.alpha

    best = max(trials, key=compute_objective)
    reason = (
        f"On held-out cells it mixes the environments to {best.mixing:.2f} (1 is fully mixed) and keeps "
        f"{compute_relative_signal(best):.0%} of the highest signal among {len(trials)} values tried. "
        "Set a higher --alpha for more mixing, or a lower one for more signal."
    )
    return AlphaChoice(best.alpha, reason, list(trials))
