"""Measurement of time and memory, in this process and in child processes."""

import multiprocessing
import os
import platform
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil
import torch
from dask.system import CPU_COUNT

import opscorrect

Call = tuple[str, Mapping[str, object]]
"""The name of a function of `opscorrect`, and its keyword arguments."""

_POLL_SECONDS = 0.02
_PRELOADED_MODULES = [
    *(f"opscorrect.api.{name}" for name in ("train", "embed", "evaluate", "profiles", "cluster", "explore")),
    "torch._dynamo",
    "scanpy",
]
_CALL_SCRIPT = """
import time, opscorrect
for name, arguments in {calls!r}:
    function = getattr(opscorrect, name)
    start = time.perf_counter()
    function(**arguments)
    print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class ProcessResult:
    """`peak_gib` excludes the pages of mapped files, which the kernel can evict."""

    seconds: float
    peak_gib: float
    stdout: str


@dataclass(frozen=True)
class CallResult:
    seconds: float
    cpu_seconds: float
    peak_gib: float


def _measure_private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def describe_hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return f"{name}, {CPU_COUNT} cores, torch {torch.__version__}"


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_steady_rate(batch_size: int, steps: Iterator[torch.Tensor], warmup_count: int, timed_count: int) -> float:
    """Return cells per second after `warmup_count` steps. Reading the last result waits for the device."""
    for _ in range(warmup_count):
        next(steps).cpu()
    seconds = measure_seconds(lambda: deque((next(steps) for _ in range(timed_count)), 1)[0].cpu())
    return batch_size * timed_count / seconds


def drop_page_cache(path: Path) -> None:
    """Make the next reads of a file come from the disk. The file must not be mapped."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_python(
    arguments: Sequence[object], directory: Path, *, checkout: Path | None = None, timeout: float = float("inf")
) -> ProcessResult:
    """Run Python in `directory`. It imports opscorrect from `checkout`; by default, from where this process did."""
    package_root = checkout.resolve() if checkout else Path(opscorrect.__file__).parents[1]
    search_path = os.pathsep.join(filter(None, [str(package_root), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TQDM_DISABLE": "1"}
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    peak_bytes = 0
    with TemporaryFile("w+") as stdout, psutil.Popen(command, cwd=directory, env=environment, stdout=stdout) as process:
        while process.poll() is None:
            if time.perf_counter() - start > timeout:
                process.kill()
                raise subprocess.TimeoutExpired(command, timeout)
            peak_bytes = max(peak_bytes, _measure_private_bytes(process))
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        stdout.seek(0)
        return ProcessResult(time.perf_counter() - start, peak_bytes / 2**30, stdout.read())


def run_command(
    call: Call, directory: Path, *, checkout: Path | None = None, timeout: float = float("inf")
) -> ProcessResult:
    """Run a call as a command line. A value of True is a flag."""
    name, arguments = call
    options = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in arguments.items()
    ]
    return run_python(["-m", "opscorrect", name, *options], directory, checkout=checkout, timeout=timeout)


def run_calls(calls: Sequence[Call], directory: Path, *, checkout: Path | None = None) -> ProcessResult:
    """Run calls of the Python API in one child process. The result's `seconds` excludes start-up and imports."""
    plain_calls = [
        (name, {key: str(value) if isinstance(value, Path) else value for key, value in arguments.items()})
        for name, arguments in calls
    ]
    result = run_python(["-c", _CALL_SCRIPT.format(calls=plain_calls)], directory, checkout=checkout)
    seconds = sum(map(float, result.stdout.splitlines()[-len(calls) :]))
    return ProcessResult(seconds, result.peak_gib, result.stdout)


def _time_call(call: Call, directory: Path) -> tuple[float, float]:
    os.chdir(directory)
    function = getattr(opscorrect, call[0])
    cpu_start = time.process_time()
    return measure_seconds(lambda: function(**call[1])), time.process_time() - cpu_start


def run_forked_call(call: Call, directory: Path) -> CallResult:
    """Run a call of the Python API in a new process, forked from one that has only imported the package."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(_time_call, call, directory)
        peak_bytes = 0
        while wait([future], _POLL_SECONDS).not_done:
            peak_bytes = max(peak_bytes, _measure_private_bytes(process))
        return CallResult(*future.result(), peak_bytes / 2**30)
