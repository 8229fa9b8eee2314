"""Bootstrap replicates of the scores. Equal seeds draw the same genes, so replicates of two embeddings are paired."""

from collections.abc import Iterator

import numpy as np

from opscorrect.metrics.corum import GenePairs

REPLICATE_COUNT = 200
MAX_NEGATIVE_COUNT = 100_000
_INTERVAL_PERCENTILES = (2.5, 97.5)
_MIN_DENOMINATOR = 1e-12


def iter_draw_counts(item_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each replicate, how often each item is drawn."""
    rng = np.random.default_rng(seed)
    for _ in range(REPLICATE_COUNT):
        yield np.bincount(rng.integers(0, item_count, item_count), minlength=item_count).astype(float)


def bootstrap_ratio(numerators: np.ndarray, denominators: np.ndarray, clusters: np.ndarray, seed: int) -> np.ndarray:
    """Resample `numerators.sum() / denominators.sum()` by drawing whole `clusters`."""
    codes = np.unique(clusters, return_inverse=True)[1]
    sums = np.stack([np.bincount(codes, numerators), np.bincount(codes, denominators)])
    totals = np.array([sums @ draw_counts for draw_counts in iter_draw_counts(sums.shape[1], seed)])
    return totals[:, 0] / np.maximum(totals[:, 1], _MIN_DENOMINATOR)


def bootstrap_f1(truth: np.ndarray, predicted: np.ndarray, seed: int) -> np.ndarray:
    """Resample macro F1 by drawing the cells on which a probe was scored."""
    class_count = int(max(truth.max(), predicted.max())) + 1
    pairs, pair_counts = np.unique(truth * class_count + predicted, return_counts=True)
    true_class, predicted_class = np.divmod(pairs, class_count)
    scores = []
    for counts in np.random.default_rng(seed).multinomial(len(truth), pair_counts / len(truth), REPLICATE_COUNT):
        totals = np.bincount(true_class, counts, class_count) + np.bincount(predicted_class, counts, class_count)
        correct_counts = np.bincount(true_class, counts * (true_class == predicted_class), class_count)
        scores.append(np.mean(2 * correct_counts[totals > 0] / totals[totals > 0]))
    return np.array(scores)


def _sample_pairs(pairs: GenePairs, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Select the positive pairs, the most similar negative pairs and a sample of the rest, with their weights."""
    indices = np.flatnonzero(~pairs.is_positive)
    weights = np.ones(len(indices))
    if len(indices) > 2 * MAX_NEGATIVE_COUNT:
        indices = indices[np.argpartition(pairs.cosine[indices], -MAX_NEGATIVE_COUNT)]
        remaining, most_similar = np.split(indices, [-MAX_NEGATIVE_COUNT])
        sample = np.random.default_rng(seed).choice(remaining, MAX_NEGATIVE_COUNT, replace=False)
        indices = np.concatenate([most_similar, sample])
        weights = np.repeat([1, len(remaining) / MAX_NEGATIVE_COUNT], MAX_NEGATIVE_COUNT)
    positives = np.flatnonzero(pairs.is_positive)
    return np.concatenate([indices, positives]), np.concatenate([weights, np.ones(len(positives))])


def bootstrap_auprc(pairs: GenePairs, seed: int) -> np.ndarray:
    """Resample the AUPRC by drawing genes. A pair's weight is the product of its genes' draw counts."""
    indices, sampling_weights = _sample_pairs(pairs, seed)
    order = np.argsort(-pairs.cosine[indices], kind="stable")
    indices = indices[order]
    sampling_weights = sampling_weights[order]
    first, second = pairs.decode_pairs(indices)
    positives = np.flatnonzero(pairs.is_positive[indices])
    distances = -pairs.cosine[indices]
    last_tied_pair = np.searchsorted(distances, distances[positives], side="right") - 1
    last_tied_positive = np.searchsorted(positives, last_tied_pair, side="right") - 1
    scores = []
    for draw_counts in iter_draw_counts(len(pairs.scored_genes), seed):
        weights = draw_counts[first] * draw_counts[second] * sampling_weights
        positive_weights = weights[positives]
        call_counts = np.maximum(np.cumsum(weights)[last_tied_pair], _MIN_DENOMINATOR)
        precision = np.cumsum(positive_weights)[last_tied_positive] / call_counts
        scores.append(precision @ positive_weights / positive_weights.sum() if positive_weights.any() else np.nan)
    return np.array(scores)


def compute_interval(replicates: np.ndarray) -> tuple[float, float]:
    """Compute the central 95% interval of `replicates`."""
    low, high = np.nanpercentile(replicates, _INTERVAL_PERCENTILES)
    return float(low), float(high)
