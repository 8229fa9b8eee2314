"""Collective operations for the processes that `torchrun` starts. In a single process each is a no-op.

Each rank passes its slice of a batch through the backbones. Their outputs are gathered, so that every rank computes
the loss of the whole batch.
"""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")
_TIMEOUT = timedelta(days=1)  # The other ranks wait while the main rank extracts the crops.


@dataclass(frozen=True)
class DistributedContext:
    """The index of this process, `rank`, among `size` processes."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def get_local_slice(self, row_count: int) -> slice:
        """Return this rank's slice of `row_count` rows."""
        return slice(row_count * self.rank // self.size, row_count * (self.rank + 1) // self.size)

    def gather_rows(self, local_rows: Tensor, row_count: int) -> Tensor:
        """Gather all `row_count` rows. The gradient of `local_rows` is scaled to suit `average_gradients`."""
        if self.size == 1:
            return local_rows
        local_slice = self.get_local_slice(row_count)
        padded = nn.functional.pad(local_rows, (0, 0, local_slice.start, row_count - local_slice.stop))
        all_rows = padded.detach().clone()
        dist.all_reduce(all_rows)
        return all_rows + self.size * (padded - padded.detach())

    def all_gather(self, local_tensor: Tensor) -> list[Tensor]:
        """Return the tensor of every rank. All must have the same shape."""
        if self.size == 1:
            return [local_tensor]
        local_tensor = local_tensor.contiguous()
        tensors = [torch.empty_like(local_tensor) for _ in range(self.size)]
        dist.all_gather(tensors, local_tensor)
        return tensors

    def average_gradients(self, model: nn.Module) -> None:
        """Replace each gradient by its mean over the ranks."""
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.size
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))

    def reduce_flags(self, *flags: bool) -> list[bool]:
        """Return the logical OR of each flag over the ranks. It runs on the host, so it never waits for a GPU."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts)
        return [bool(count) for count in counts]

    def run_on_main_rank(self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank only, and broadcast its result, which must be small."""
        result: list[Any] = [function() if self.is_main_rank else None]
        if self.size > 1:
            dist.broadcast_object_list(result, device=torch.device("cpu"))
        return result[0]

    def broadcast_tensors(self, *tensors: Tensor) -> None:
        """Overwrite tensors with the main rank's values, from which rounding may have made them differ."""
        if self.size == 1:
            return
        for tensor in tensors:
            contiguous = tensor.contiguous()
            dist.broadcast(contiguous, 0)
            tensor.copy_(contiguous)

    def synchronize_batch_norm(self, model: nn.Module) -> None:
        """Make each `BatchNorm2d` of `model` use the statistics of all ranks."""
        if self.size == 1:
            return
        for module in model.modules():
            if type(module) is nn.BatchNorm2d:
                module.__class__ = _SyncBatchNorm


SINGLE_PROCESS = DistributedContext()


def init_distributed(device: torch.device) -> DistributedContext:
    """Join the process group that `torchrun` describes in the environment, if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        return SINGLE_PROCESS
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return DistributedContext(dist.get_rank(), dist.get_world_size())


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, local_tensor: Tensor) -> Tensor:
        total = local_tensor.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total


class _SyncBatchNorm(nn.BatchNorm2d):
    """Batch normalization over all ranks. `torch.nn.SyncBatchNorm` requires a GPU."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        local_sums = torch.stack([torch.ones_like(mean), mean, variance + mean.double() ** 2]) * x[:, 0].numel()
        count, total, total_squares = _AllReduceSum.apply(local_sums)
        mean = (total / count).float()
        variance = (total_squares / count - (total / count) ** 2).float()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)).float(), self.momentum)
        gain = self.weight * (variance + self.eps).rsqrt()
        return ((x - mean[:, None, None]) * gain[:, None, None] + self.bias[:, None, None]).to(x.dtype)
