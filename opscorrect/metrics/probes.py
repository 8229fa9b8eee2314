"""Classifiers that predict the environment from an embedding. They run on the device of their inputs."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional as F

from opscorrect.errors import UndefinedScore
from opscorrect.stats.grouped import rank_within_groups, standardize_columns, sum_by_group, to_tensor

FIT_FRACTION = 0.6
HIDDEN_UNIT_COUNT = 256

_MIN_RELATIVE_VARIANCE = 1e-10  # A principal axis with less variance holds only float32 rounding error.
_PRECONDITIONER_RIDGE = 10
_MIN_LOGIT = -40  # Lower values would produce subnormal numbers, which are slow.
_CPU_CHUNK_LOGIT_COUNT = 2**18  # The logits of a chunk of rows stay in the cache.
_LBFGS_OPTIONS = {"maxiter": 100, "maxcor": 20, "gtol": 2e-5}

_MLP_TRAINING_FRACTION = 0.9
_MLP_LEARNING_RATE = 3e-3
_MLP_BATCH_SIZE_RANGE = (16, 512)
_MIN_STEPS_PER_EPOCH = 30
_MAX_EPOCH_COUNT = 60
# Training stops after this many steps without a gain in F1, rounded to a number of epochs in the range.
_STEPS_WITHOUT_GAIN = 800
_EPOCHS_WITHOUT_GAIN_RANGE = (4, 8)
_MIN_F1_GAIN = 1e-3

Predictor = Callable[[Tensor], Tensor]


def compute_macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Average the F1 scores of the classes that occur in `truth` or `predicted`."""
    class_count = max(truth.max(), predicted.max()) + 1
    correct_counts = np.bincount(truth[truth == predicted], minlength=class_count)
    total_counts = np.bincount(truth, minlength=class_count) + np.bincount(predicted, minlength=class_count)
    is_present = total_counts > 0
    return float(np.mean(2 * correct_counts[is_present] / total_counts[is_present]))


def draw_stratified_mask(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Mark a random `fraction` of the rows of each label."""
    random_key = np.argsort(np.random.default_rng(seed).permutation(len(labels)))
    return rank_within_groups(labels, random_key) < np.round(fraction * np.bincount(labels))[labels]


def _compute_class_weights(labels: Tensor) -> Tensor:
    sizes = torch.bincount(labels)
    return len(labels) / (len(sizes) * sizes.float())


def fit_logistic(x: Tensor, labels: Tensor, seed: int = 0) -> Predictor:
    """Fit a class-balanced multinomial regression with scikit-learn's default penalty (C = 1)."""
    # The problem is solved in whitened coordinates, where L-BFGS needs few steps. The penalty follows the basis.
    variance, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
    scale = (variance.clamp(min=0) + _PRECONDITIONER_RIDGE / len(x)).rsqrt().float()
    basis = axes.float() * scale
    design = F.pad(x @ basis, (0, 1), value=1.0)
    penalty = F.pad(scale**2, (0, 1)) / len(x)
    class_weights = _compute_class_weights(labels)
    row_weights = class_weights[labels] / len(x)
    class_sums = sum_by_group(design * row_weights[:, None], labels, len(class_weights))

    chunk_size = max(1, _CPU_CHUNK_LOGIT_COUNT // len(class_weights)) if x.is_cpu else len(x)
    # Both products are fastest with a row-major right operand.
    chunks = [
        (rows, rows.T.contiguous(), chunk_weights)
        for rows, chunk_weights in zip(design.split(chunk_size), row_weights.split(chunk_size), strict=True)
    ]

    def reshape_parameters(parameters: np.ndarray) -> Tensor:
        return to_tensor(parameters, x.device).float().view_as(class_sums)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = reshape_parameters(parameters)
        gradient = penalty * weights - class_sums
        log_normalizers = []
        for rows, columns, chunk_weights in chunks:
            logits = weights @ columns
            maxima = logits.amax(0)
            exponentials = logits.sub_(maxima).clamp_(min=_MIN_LOGIT).exp_()
            normalizers = exponentials.sum(0)
            gradient += exponentials.mul_(chunk_weights / normalizers) @ rows
            log_normalizers.append(maxima + normalizers.log())
        # Shifting all classes equally does not change the loss, but rounding error would drift in that direction.
        gradient -= gradient.mean(0)
        cross_entropy = torch.cat(log_normalizers).double() @ row_weights.double() - (weights * class_sums).sum()
        loss = cross_entropy + 0.5 * (penalty * weights**2).sum()
        outputs = torch.cat([loss[None], gradient.flatten().double()]).cpu().numpy()  # One copy waits for a GPU once.
        return float(outputs[0]), outputs[1:]

    with threadpool_limits(1, "blas"):
        solution = minimize(
            compute_loss, np.zeros(class_sums.numel()), jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS
        )
    weights = reshape_parameters(solution.x)
    coefficients = basis @ weights[:, :-1].T
    return lambda rows: torch.addmm(weights[:, -1], rows, coefficients).argmax(1)


def _compute_whitening_basis(x: Tensor) -> Tensor:
    """Compute the matrix that gives each principal axis of the standardized rows `x` unit variance."""
    rows = x.double()
    variance, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    is_signal = variance > _MIN_RELATIVE_VARIANCE * variance[-1]
    # The symmetric form does not depend on the signs of the eigenvectors, which differ between devices.
    return ((axes * torch.where(is_signal, variance.rsqrt(), 0)) @ axes.T).float()


def _build_network(feature_count: int, class_count: int, seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(feature_count, HIDDEN_UNIT_COUNT),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN_UNIT_COUNT, class_count),
        )


def fit_mlp(x: Tensor, labels: Tensor, seed: int = 0) -> Predictor:
    """Fit a class-balanced network with one hidden layer, with early stopping on a tenth of the rows.

    The inputs are whitened, so that a direction of low variance cannot hide an environment.
    """
    basis = _compute_whitening_basis(x)
    whitened = x @ basis
    class_weights = _compute_class_weights(labels)
    network = _build_network(x.shape[1], len(class_weights), seed).to(x.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=_MLP_LEARNING_RATE, fused=True)

    host_labels = labels.cpu().numpy()
    is_training = draw_stratified_mask(host_labels, _MLP_TRAINING_FRACTION, seed)
    training_rows = np.flatnonzero(is_training)
    validation_rows = training_rows if is_training.all() else np.flatnonzero(~is_training)
    validation_inputs = whitened[to_tensor(validation_rows, x.device)]
    batch_size = int(np.clip(len(training_rows) // _MIN_STEPS_PER_EPOCH, *_MLP_BATCH_SIZE_RANGE))

    max_epochs_without_gain = np.clip(
        _STEPS_WITHOUT_GAIN * batch_size // len(training_rows), *_EPOCHS_WITHOUT_GAIN_RANGE
    )

    rng = np.random.default_rng(seed)
    best_score = -1.0
    best_state = network.state_dict()
    epochs_without_gain = 0
    for _ in range(_MAX_EPOCH_COUNT):
        with torch.enable_grad():
            for batch in to_tensor(rng.permutation(training_rows), x.device).split(batch_size):
                optimizer.zero_grad()
                logits = network(whitened.index_select(0, batch))
                F.cross_entropy(logits, labels[batch], weight=class_weights).backward()
                optimizer.step()
        with torch.no_grad():
            predicted = network(validation_inputs).argmax(1).cpu().numpy()
        score = compute_macro_f1(host_labels[validation_rows], predicted)
        epochs_without_gain = 0 if score > best_score + _MIN_F1_GAIN else epochs_without_gain + 1
        if score >= best_score:
            best_score = score
            best_state = {name: value.clone() for name, value in network.state_dict().items()}
        if epochs_without_gain == max_epochs_without_gain or best_score > 1 - _MIN_F1_GAIN:
            break
    network.requires_grad_(False).load_state_dict(best_state)
    return lambda rows: network(rows @ basis).argmax(1)


def run_probe(
    points: np.ndarray,
    labels: np.ndarray,
    fit: Callable[[Tensor, Tensor, int], Predictor] = fit_logistic,
    seed: int = 0,
    device: torch.device | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a probe to `FIT_FRACTION` of each label's rows. Return the labels and the predictions of the rest."""
    is_usable = np.bincount(labels)[labels] > 1
    classes, codes = np.unique(labels[is_usable], return_inverse=True)
    if len(classes) < 2:
        raise UndefinedScore(f"A probe requires 2 batches of at least 2 cells, and there are {len(classes)}.")
    standardized = standardize_columns(points if is_usable.all() else points[is_usable]).astype(np.float32)
    is_fitted = draw_stratified_mask(codes, FIT_FRACTION, seed)
    predict = fit(to_tensor(standardized[is_fitted], device), to_tensor(codes[is_fitted], device), seed)
    return codes[~is_fitted], predict(to_tensor(standardized[~is_fitted], device)).cpu().numpy()
