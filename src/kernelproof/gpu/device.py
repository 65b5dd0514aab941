"""Choose the device, and refuse to fall back to the CPU when a GPU is there but cannot be used."""

import ctypes
import functools
import os
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import torch

from kernelproof._utils import torch_internals
from kernelproof._utils.arrays import Device
from kernelproof.gpu.card import OLDEST, card_of
from kernelproof.gpu.driver import library

_USE_THE_CPU = 'To use the CPU on purpose, pass device="cpu" or set CUDA_VISIBLE_DEVICES="".'


class GpuUnusableError(RuntimeError):
    """A GPU is present or was asked for, and this environment cannot drive it."""


def resolve_device(device: Device = None) -> torch.device:
    """Return the CPU, or a working CUDA device with its index. None means the current GPU if there is one."""
    if device is None:
        if not torch.cuda.is_available() and not _gpu_is_present():
            return torch.device("cpu")
        device = "cuda"
    chosen = _parse(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    refuse_forked_process()
    if problem := _torch_problem():
        raise GpuUnusableError(f"{problem} {_USE_THE_CPU}")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"device: there is no cuda:{index}; torch sees {torch.cuda.device_count()} GPU(s)")
    chosen = torch.device("cuda", index)
    card = card_of(chosen)
    if problem := _age_problem(card.name, card.capability) or _build_problem(card.capability) or _cupy_problem():
        raise GpuUnusableError(f"{problem} {_USE_THE_CPU}")
    return chosen


def start_early(device: Device) -> None:
    """Has the driver make the GPU's context on another thread, while this one imports CuPy and reads files.

    Whatever goes wrong here is left for `resolve_device` to explain.
    """
    chosen = torch.device("cuda") if device is None else _parse(device)
    if (
        chosen.type == "cpu"
        or torch.version.cuda is None
        or torch.cuda.is_initialized()
        or torch_internals.is_in_bad_fork()
    ):
        return

    def make_context() -> None:
        with suppress(OSError):
            driver, card = library(), ctypes.c_int()
            if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(card), chosen.index or 0):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), card)

    threading.Thread(target=make_context).start()
    with suppress(ImportError, RuntimeError):
        _cupy_cuda_major()


def refuse_forked_process() -> None:
    if torch_internals.is_in_bad_fork():
        raise GpuUnusableError(
            "CUDA cannot be used in a process forked after it had started. "
            f'Give a DataLoader multiprocessing_context="spawn". {_USE_THE_CPU}'
        )


def gpu_facts(device: torch.device) -> dict[str, str | int | None] | None:
    """Describe a resolved device for a manifest; None for the CPU."""
    if device.type != "cuda":
        return None
    card = card_of(device)
    driver_cuda = _driver_cuda()
    return {
        "name": card.name,
        "capability": "{}.{}".format(*card.capability),
        "memory_bytes": card.memory_bytes,
        "l2_bytes": torch.cuda.get_device_properties(device).L2_cache_size,
        "multiprocessors": card.multiprocessors,
        "driver": next(iter(_query_driver("driver_version")), None),
        "driver_cuda": "{}.{}".format(*driver_cuda) if driver_cuda else None,
        "torch_cuda": torch.version.cuda,
        **({"emulated": True} if card.emulated else {}),
        **({"emulated_architecture": True} if card.emulated_architecture else {}),
    }


def _parse(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f"device: expected a string, a GPU index, a torch.device or None, got {type(device).__name__}")
    try:
        parsed = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f'device: expected "cpu", "cuda", "cuda:N" or a GPU index, got {device!r}')
    return parsed


def _gpu_is_present() -> bool:
    """Ask the system, because torch answers "no" both for no GPU and for a broken set-up."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    return bool(_query_driver("name")) or any(Path("/dev").glob("nvidia[0-9]*"))


def _torch_problem() -> str | None:
    if torch.cuda.is_available():
        return None if torch.version.cuda else "This build of torch is not for CUDA; the kernels need an NVIDIA GPU."
    if not _gpu_is_present():
        return "No NVIDIA GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    # No other torch or driver would help a card that is too old, so that is said first.
    capabilities = [tuple(map(int, re.findall(r"\d+", answer))) for answer in _query_driver("compute_cap")]
    newest, name = max(zip(capabilities, _query_driver("name"), strict=False), default=((), ""))
    if len(newest) == 2 and (problem := _age_problem(name, newest)):
        return problem
    driver = _driver_cuda()
    if driver is None:
        return "An NVIDIA GPU is present but its driver does not load. Reinstall the driver, then check `nvidia-smi`."
    if driver[0] < 12:
        return f"The NVIDIA driver supports only CUDA {driver[0]}.{driver[1]}. Update it to release 525 or later."
    extra = f"cuda{min(driver[0], 13)}"
    install = f'run `pip uninstall torch`, then install kernelproof again with its extra: `pip install ".[{extra}]"`'
    if torch.version.cuda is None:
        return f"An NVIDIA GPU is present but torch {torch.__version__} is built without CUDA: {install}."
    if _major(torch.version.cuda) > driver[0]:
        return (
            f"torch needs CUDA {torch.version.cuda} but the driver supports only {driver[0]}.{driver[1]}. "
            f"Update the driver, or {install}."
        )
    return "An NVIDIA GPU is present but torch cannot start CUDA: check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def _age_problem(name: str, capability: tuple[int, ...]) -> str | None:
    if capability >= OLDEST:
        return None
    advice = " On Kaggle, choose the T4 accelerator." if "KAGGLE_KERNEL_RUN_TYPE" in os.environ else ""
    return (
        f"{name} has compute capability {capability[0]}.{capability[1]}, and the kernels need "
        f"{OLDEST[0]}.{OLDEST[1]} or later: a T4, an RTX 20 or anything newer.{advice}"
    )


def _build_problem(capability: tuple[int, int]) -> str | None:
    """torch starts on a card that is newer than its kernels, and fails at the first launch."""
    built_for = tuple(map(int, re.findall(r"\d+", torch.version.cuda or "")))
    needed = {(10, 3): (12, 9), (11, 0): (13, 0)}.get(capability, (12, 8))
    if built_for >= needed or capability < (10, 0):
        return None
    return (
        f"This card needs CUDA {needed[0]}.{needed[1]} or later, and torch is built for {torch.version.cuda}. "
        "Run `pip uninstall torch`, then install kernelproof again with its `cuda12` or `cuda13` extra."
    )


def _cupy_problem() -> str | None:
    needed = _major(str(torch.version.cuda))
    install = f"`pip install cupy-cuda{needed}x`"
    try:
        found = _cupy_cuda_major()
    except (ImportError, RuntimeError) as error:
        return f"A GPU is present but CuPy, which compiles the kernels, does not load ({error}). Run {install}."
    if found != needed:
        return f"torch uses CUDA {needed} but CuPy uses CUDA {found}. Uninstall cupy-cuda{found}x, then run {install}."
    return None


def _major(version: str) -> int:
    return int(version.partition(".")[0])


@functools.cache
def _cupy_cuda_major() -> int:
    import cupy  # slow to import, and absent on machines without a GPU

    return int(cupy.cuda.runtime.runtimeGetVersion()) // 1000


@functools.cache
def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports."""
    version = ctypes.c_int()
    try:
        failed = library().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


@functools.cache
def _query_driver(field: str) -> tuple[str, ...]:
    """One answer per GPU from nvidia-smi; none if it is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(line.strip() for line in answer.stdout.splitlines() if line.strip())
