"""Selection of the device and of its numeric precision."""

import os

import torch

from opscorrect.errors import InputError

_MIN_BFLOAT16_CAPABILITY = 8


def choose_device(name: str | None) -> torch.device:
    """Resolve `cpu`, `cuda` or `cuda:N`. None or `auto` selects a GPU if there is one; under torchrun, the rank's."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device_type, _, index = str(name).partition(":")
    if str(name) != "cpu" and (device_type != "cuda" or not (index or "0").isdigit()):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}.")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {name} was requested, but torch finds {torch.cuda.device_count() or 'no'} CUDA GPU. "
            "Use --device cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return torch.device(str(name))


def has_fast_bfloat16(device: torch.device) -> bool:
    """Check for native bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_CAPABILITY
    return torch.cpu._is_avx512_bf16_supported()


def use_mixed_precision(x: torch.Tensor, enabled: bool) -> torch.autocast:
    """Return a context in which operations on the device of `x` run in bfloat16, if `enabled`."""
    return torch.autocast(x.device.type, torch.bfloat16, enabled=enabled)
