"""The operations at which a host would wait for a GPU, counted on the CPU."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from pooled_tables import make_pooled_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import opscorrect as oc
from opscorrect.hits.permutation import permute_replicates
from opscorrect.metrics import probes
from opscorrect.stats.moments import Moments
from opscorrect.stats.neighbors import find_nearest_neighbors
from opscorrect.training.trainer import Trainer

# These return a host value, or a tensor whose shape depends on values on the device.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim",
    "unique_consecutive", "_linalg_check_errors", "_linalg_eigh",
}  # fmt: skip


class OperatorCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in SYNCHRONIZING_OPERATORS or has_mask:
            self.counts[name] += 1
        return operator(*args, **(kwargs or {}))


class CopyCounter(TorchFunctionMode):
    """Counts blocking copies in both directions. `numpy()` alone is not one, because it only accepts a host tensor."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        has_device = any(isinstance(value, torch.device | str) for value in (*args, *kwargs.values()))
        is_transfer = name == "to" and has_device and not kwargs.get("non_blocking")
        is_upload = name in ("tensor", "as_tensor") and has_device and not isinstance(args[0], torch.Tensor)
        if name in ("cpu", "tolist", "new_tensor") or is_transfer or is_upload:
            self.counts[name] += 1
        return function(*args, **kwargs)


@contextmanager
def count_synchronizations():
    counts = Counter()
    with CopyCounter(counts), OperatorCounter(counts):
        yield counts


def count_call(function, *arguments, **keywords):
    with count_synchronizations() as counts:
        function(*arguments, **keywords)
    return counts


CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("operation", "expected_count"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.unique(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: torch.from_numpy(np.ones(2)).to(x.device), 1),
        (lambda x: torch.tensor(1.0, device=x.device), 1),
        (lambda x: torch.where(x > 0, x, 0).to(torch.float64).sum(), 0),
    ],
)
def test_counter_detects_each_kind_of_synchronization(operation, expected_count):
    assert count_call(operation, torch.arange(3.0)).total() == expected_count


@pytest.mark.parametrize("kind", ["images", "paper", "table"])
def test_training_synchronizations_do_not_grow_with_steps(kind, screen, monkeypatch):
    """The trainer reads the loss once in 25 steps, so the counts are equal below that."""
    counts = []
    take_steps = Trainer._take_steps

    class StepsTaken(Exception):
        pass

    def count_steps(trainer, _):
        take_steps(trainer, 1)  # The first step creates the optimizer's state.
        counts.extend(count_call(take_steps, trainer, last_step) for last_step in (2, 6))
        raise StepsTaken

    monkeypatch.setattr(Trainer, "_take_steps", count_steps)
    arguments = {"plates": screen / "plates.zarr", "query": "tile == 0", "size": 16}
    if kind == "paper":
        arguments |= {"recipe": "paper", "encoder": "small"}
    elif kind == "table":
        make_pooled_table(2000).to_parquet("table.parquet")
        arguments = {"features": "table.parquet"}
    with pytest.raises(StepsTaken):
        oc.train(**arguments, steps=6, batch_size=64, compile=False, device="cpu")
    assert counts[0] == counts[1]


def test_embedding_copies_only_its_four_outputs_for_each_batch(run, monkeypatch):
    counts = []
    batch_counts = []
    for batch_size in (1000, 250):
        monkeypatch.setattr("opscorrect.datasets.loader._BATCH_SIZE_RANGE", (batch_size, batch_size))
        with count_synchronizations() as call_counts:
            adata = oc.embed(run, out=f"{batch_size}.h5ad", device="cpu")
        counts.append(call_counts)
        batch_counts.append(-(-adata.n_obs // batch_size))
    assert 0 < (counts[1] - counts[0]).total() <= 4 * (batch_counts[1] - batch_counts[0])


def test_permutation_synchronizations_do_not_grow_with_batches(monkeypatch):
    monkeypatch.setattr("opscorrect.hits.permutation.MAX_CHUNK_VALUE_COUNT", 2000)
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(5, 4, 8)), np.zeros(4, int), rng.normal(size=(60, 8)), np.zeros(60, int), 0.5
    few, many = (count_call(permute_replicates, *arguments, count, rng, CPU) for count in (100, 2000))
    assert few == many


def test_neighbor_search_synchronizations_do_not_grow_with_batches():
    points = np.random.default_rng(0).normal(size=(3000, 4))
    few, many = (count_call(find_nearest_neighbors, points, np.arange(count), 5, CPU) for count in (10, 3000))
    assert few == many


def test_moments_synchronizations_do_not_grow_with_blocks():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 4))
    labels = rng.integers(-1, 5, 600), rng.integers(0, 3, 600), 5
    few, many = (count_call(Moments.from_blocks, np.split(values, count), *labels, device=CPU) for count in (2, 20))
    assert few == many


@pytest.fixture
def probe_inputs():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1200) % 4
    return torch.randn(1200, 6, generator=generator) + torch.eye(6)[labels], labels


def test_network_probe_synchronizes_once_for_each_epoch_and_never_for_a_step(probe_inputs, monkeypatch):
    def count_probe(epoch_count, batch_size):
        monkeypatch.setattr(probes, "_MAX_EPOCH_COUNT", epoch_count)
        monkeypatch.setattr(probes, "_MLP_BATCH_SIZE_RANGE", (batch_size, batch_size))
        return count_call(probes.fit_mlp, *probe_inputs).total()

    assert count_probe(1, 512) == count_probe(1, 32) == count_probe(3, 512) - 2


def test_logistic_probe_synchronizes_once_for_each_evaluation_of_its_loss(probe_inputs, monkeypatch):
    """SciPy's optimizer runs on the host. Its iterations are limited, whatever the number of cells."""
    solutions = []
    minimize = probes.minimize

    def record_solution(*arguments, **keywords):
        solutions.append(minimize(*arguments, **keywords))
        return solutions[-1]

    monkeypatch.setattr(probes, "minimize", record_solution)
    many = count_call(probes.fit_logistic, *probe_inputs)
    monkeypatch.setitem(probes._LBFGS_OPTIONS, "maxiter", 1)
    few = count_call(probes.fit_logistic, *probe_inputs)
    assert (many - few).total() == solutions[0].nfev - solutions[1].nfev > 0
