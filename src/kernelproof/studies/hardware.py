"""The limits of this machine, which the other notebooks draw as ceilings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.figure import Figure

from kernelproof.lab import Contender, Results, Run, measure, style, summarize
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.bench.timing import FLUSH_BYTES
from kernelproof.lab.plotting import canvas
from kernelproof.lab.results import load_results

NOTEBOOK = "01_hardware_limits"

MEMORY_COPY, MEMORY_READ = "memory copy", "memory read"
MATMUL_FP16, MATMUL_FP32 = "fp16 product", "fp32 product"
PCIE_PINNED, PCIE_PAGEABLE, PCIE_BACK = "pinned to GPU", "pageable to GPU", "GPU to pinned"
HOST_COPY = "host copy to pinned"
LAUNCH, ROUND_TRIP = "launch and wait", "launch and read back"

MEBIBYTE = 1 << 20
_MOST = 1 << 16  # mebibytes in a buffer, and the side of a matrix
_PANELS = {
    "memory": "Memory, GB/s",
    "arithmetic": "Matrix product, TFLOP/s",
    "transfer": "Between host and GPU, GB/s",
    "latency": "Smallest job, µs",
}


def memory(run: Run, mebibytes: int | None = None) -> pd.DataFrame:
    """Copying reads and writes each byte, so it counts twice; summing only reads."""
    size = _positive("mebibytes", mebibytes, run.pick(quick=256, full=1024)) * MEBIBYTE
    _require_room(run, "mebibytes", mebibytes, 2 * size)
    source = _random(run, size // 4)
    copy = source.clone()
    contenders = {
        MEMORY_COPY: Contender(lambda: copy.copy_(source), "events"),
        MEMORY_READ: Contender(source.sum, "events"),
    }
    samples = _time(run, contenders, "memory", flush_l2=True)
    moved = samples["contender"].map({MEMORY_COPY: 2 * size, MEMORY_READ: size})
    return samples.assign(size=size, value=moved / samples["seconds"] / 1e9, unit="GB/s")


def arithmetic(run: Run, side: int | None = None) -> pd.DataFrame:
    """Square products: fp16 on the tensor cores, and true fp32, which cannot use them."""
    given, side = side, _positive("side", side, run.pick(quick=4096, full=8192) if run.on_gpu else 1024)
    _require_room(run, "side", given, 3 * side**2 * (4 + 2 * run.on_gpu))
    a, b = _random(run, 2, side, side)
    contenders = {MATMUL_FP32: _product(a, b)}
    if run.on_gpu:  # most CPUs only emulate fp16
        contenders = {MATMUL_FP16: _product(a.half(), b.half()), **contenders}
    with _true_fp32():
        samples = _time(run, contenders, "arithmetic", flush_l2=True)
    return samples.assign(size=side, value=2 * side**3 / samples["seconds"] / 1e12, unit="TFLOP/s")


def transfer(run: Run, mebibytes: int | None = None) -> pd.DataFrame:
    """PCIe in both directions, and the host's copy into pinned memory. Empty without a GPU."""
    if not run.on_gpu:
        return pd.DataFrame()
    size = _positive("mebibytes", mebibytes, run.pick(quick=64, full=256)) * MEBIBYTE
    _require_room(run, "mebibytes", mebibytes, 2 * size, torch.device("cpu"))
    resident = _random(run, size // 4)
    pageable = resident.cpu()
    pinned = pageable.pin_memory()
    contenders = {
        PCIE_PINNED: Contender(lambda: resident.copy_(pinned, non_blocking=True)),
        PCIE_PAGEABLE: Contender(lambda: resident.copy_(pageable)),
        PCIE_BACK: Contender(lambda: pinned.copy_(resident, non_blocking=True)),
        HOST_COPY: Contender(lambda: pinned.copy_(pageable), "host"),
    }
    samples = _time(run, contenders, "transfer", burst=5)
    return samples.assign(size=size, value=size / samples["seconds"] / 1e9, unit="GB/s")


def latency(run: Run) -> pd.DataFrame:
    """The smallest job there is, through torch: add one to one number."""
    number = torch.zeros(1, device=run.device)
    contenders = {LAUNCH: Contender(lambda: number.add_(1))} if run.on_gpu else {}
    contenders[ROUND_TRIP] = Contender(lambda: number.add_(1).item(), "host")  # item() itself waits for the GPU
    samples = _time(run, contenders, "latency", samples=200)
    return samples.assign(size=1, value=samples["seconds"] * 1e6, unit="µs")


def limits(samples: pd.DataFrame) -> pd.DataFrame:
    """A row per limit: its kind, unit, median and interval."""
    return summarize(samples, by=["kind", "unit"], of="value")


def ceilings(run: Run) -> dict[str, float]:
    """Each limit's median by name, in GB/s, TFLOP/s or µs. Also adds the table "ceilings" to the run, for figures.

    They come from 01_hardware_limits under the same label if that ran on this hardware, or else are measured now.
    """
    stored = load_results(run.project.results(run.label) / NOTEBOOK)
    if stored and all(stored.manifest[part] == run.machine[part] for part in ("gpu", "cpu")):
        samples = stored.tables["samples"]
    else:
        samples = join([memory(run), arithmetic(run), transfer(run), latency(run)])
    run.add_table("ceilings", limits(samples))
    return stored_ceilings(run.results())


def stored_ceilings(results: Results) -> dict[str, float]:
    """What `ceilings` returned, for a function that draws from results."""
    table = results.tables["ceilings"]
    return dict(zip(table["contender"], table["median"], strict=True))


def draw_limits(results: Results) -> Figure:
    table = limits(results.tables["samples"])
    kinds = list(table["kind"].unique())
    kinds = canvas.this_page(kinds, [0.3 * (table["kind"] == kind).sum() + 1 for kind in kinds], margin=0.3)
    heights = [(table["kind"] == kind).sum() + 0.3 for kind in kinds]
    figure, _ = plt.subplots(
        len(kinds), figsize=(8, 0.3 * sum(heights) + 0.9 * len(kinds) + 0.3), height_ratios=heights
    )
    for ax, kind in zip(figure.axes, kinds, strict=True):
        rows = table[table["kind"] == kind]
        style.bars(ax, rows, text="{:,.0f}" if rows["median"].max() >= 1000 else "{:.3g}")
        title, _, unit = _PANELS[kind].rpartition(", ")
        ax.set(title=title, xlabel=unit)
    return figure


def _time(run: Run, contenders: dict[str, Contender], kind: str, **options: Any) -> pd.DataFrame:
    return measure(contenders, device=run.device, budget=0.5, kind=kind, **options)


def _random(run: Run, *shape: int) -> torch.Tensor:
    """Random values: a card draws less power on zeros, and so runs faster than it would on real data."""
    generator = torch.Generator(run.device).manual_seed(run.seed)
    return torch.randn(shape, generator=generator, device=run.device)


def _product(a: torch.Tensor, b: torch.Tensor) -> Contender:
    out = torch.empty_like(a)
    return Contender(lambda: torch.mm(a, b, out=out), "events")


def _positive(name: str, value: int | None, default: int) -> int:
    if value is not None and (not isinstance(value, int) or not 1 <= value <= _MOST):
        raise ValueError(f"{name}: expected a positive whole number up to {_MOST:,}, got {value!r}")
    return value or default


def _require_room(run: Run, name: str, given: int | None, size: int, device: torch.device | None = None) -> None:
    """For a size that the reader gave. The defaults take under 3 GB."""
    device = device or run.device
    needed, where = (size + FLUSH_BYTES, "card") if device.type == "cuda" else (size, "host")
    if given and needed > (free := sizing.room(device)):
        amounts = f"it needs {needed / 1e9:.3g} GB, and the {where} has {free / 1e9:.3g} GB free"
        raise ValueError(f"{name}: {given:,} would run out of memory: {amounts}")


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
