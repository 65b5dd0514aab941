"""The centroid update alone, as the sizes of the clusters go from even to skewed."""

from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof import kmeans
from kernelproof.lab import Contender, Results, measure, median, style, summarize
from kernelproof.lab.plotting.bar_charts import mark_speedups
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans import figures, oracle, verdicts
from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup, join
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, KI, UPDATE, Case, Shape

CONTENDERS = (style.OURS, DESIGN, style.FLASHLIB, style.ATOMIC)
NEAREST, EVEN, ZIPF, HALF = "nearest centroid", "even", "Zipf", "half in one cluster"
ATOMIC_CLAIMS = {"flash_kmeans.atomic_even": EVEN, "flash_kmeans.atomic_skewed": HALF}


def default_case(lineup: Lineup, shape: Shape | None) -> Case:
    shape = shape or lineup.choose(cpu=Shape(16 * KI, 256, 128), quick=ASSIGN, full=UPDATE)
    return Case(shape, "fp16" if lineup.run.on_gpu else "fp32")


def named(case: Case, labels: str) -> str:
    return f"{case.shape}, {case.dtype}: {labels}"


def make_labels(kind: str, x: torch.Tensor, centroids: torch.Tensor, seed: int) -> torch.Tensor:
    """int32 [1, N]. Only NEAREST has anything to do with the points."""
    if kind == NEAREST:
        return kmeans.assign(x, centroids, device=x.device)
    k, generator = centroids.shape[1], torch.Generator(x.device).manual_seed(seed)
    ranks = torch.arange(1, k + 1, dtype=torch.float64)
    shares = 1 / ranks if kind == ZIPF else torch.ones_like(ranks)
    if kind == HALF:
        shares[0] = max(1, k - 1)
    ends = (shares.cumsum(0) / shares.sum())[:-1].to(x.device)
    draws = torch.rand(x.shape[:2], dtype=torch.float64, generator=generator, device=x.device)
    return torch.searchsorted(ends, draws, out_int32=True)


def sweep(lineup: Lineup, case: Case) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The timing samples with their GB/s of points, and each contender's error against float64's means."""
    data = lineup.data(case)
    parts = [_one_kind(lineup, case, kind, *data) for kind in (NEAREST, EVEN, ZIPF, HALF)] if data else []
    samples = join(part[0] for part in parts)
    return samples.assign(gb_per_second=case.input_bytes / samples["seconds"] / 1e9), join(part[1] for part in parts)


def errors(checks: pd.DataFrame) -> pd.DataFrame:
    table = figures.wide(checks, "error")
    if not checks.empty:
        largest = checks.groupby("case", sort=False)["largest_share"].first()
        table.insert(1, "largest cluster", [f"{share:.2%}" for share in largest])
    return table


def judge(lineup: Lineup, case: Case, samples: pd.DataFrame) -> None:
    departures = verdicts.other_shape(case, UPDATE)
    if samples.empty:
        for entry in (*ATOMIC_CLAIMS, "flash_kmeans.update_speedup"):
            lineup.run.not_tested(entry, lineup.reason(case))
        return
    for claim, kind in ATOMIC_CLAIMS.items():
        rates = verdicts.of_case(samples, named(case, kind)).groupby("contender")["gb_per_second"]
        measured = {name: median(values) for name, values in rates}
        if style.ATOMIC in measured:
            notes = [
                *departures,
                "the shape and the cluster sizes are our choice",
                "GB/s counts one read of the points",
            ]
            lineup.run.judge(claim, measured[style.ATOMIC], ours=measured.get(style.OURS), departures=notes)
        else:
            lineup.run.not_tested(claim, lineup.reason(named(case, kind), style.ATOMIC))
    verdicts.judge_speedup(
        lineup, "flash_kmeans.update_speedup", samples, named(case, NEAREST), style.ATOMIC, departures
    )


def published(lineup: Lineup) -> pd.DataFrame:
    return pd.DataFrame({"gb_per_second": [lineup.run.claims[claim].published for claim in ATOMIC_CLAIMS]})


def draw(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    published = results.tables["published"]["gb_per_second"].iloc[0]
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_READ]

    def mark(ax: Axes, case: str) -> None:
        ax.axvline(limit, color=style.INK, linestyle=":", linewidth=1.2)
        ax.axvline(published, color=style.INK, linestyle="--", linewidth=1.2)
        if case.endswith(NEAREST):
            claims = {style.ATOMIC: "flash_kmeans.update_speedup"}
            mark_speedups(ax, verdicts.of_case(summary, case), DESIGN, claims, rates=True)

    summary = summarize(results.tables["samples"], "case", of="gb_per_second")
    figure = figures.bar_panels(summary, "GB/s of points", mark=mark)
    lines = f"Dashed: the {published:g} GB/s published for atomic scatter. Dotted: reading memory on this machine."
    style.caption(figure, f"{results.hardware}. {lines}")
    return figure


def _one_kind(lineup: Lineup, case: Case, kind: str, x: torch.Tensor, c: torch.Tensor) -> tuple[Any, pd.DataFrame]:
    run, where = lineup.run, named(case, kind)
    labels = make_labels(kind, x, c, run.seed)
    check = oracle.MeanCheck(x, labels)
    columns: dict[str, Any] = case.columns() | {"case": where, "labels": kind}
    largest = int(labels[0].bincount().max()) / labels.numel()
    contenders, rows = {}, []

    def prepare(name: str) -> None:
        call = lineup.libraries[name].update(x, labels, c)
        centroids = call()
        error = check.error(centroids)
        if name == style.OURS and (units := check.error(centroids, oracle.OUR_CENTRES)) > 1:
            raise AssertionError(f"{name}'s centroids are {units:.3g} units of rounding from the means at {where}")
        contenders[name] = Contender(call, "events")
        rows.append({**columns, "largest_share": largest, "contender": name, "error": error})

    for name in lineup.present(CONTENDERS):
        lineup.attempt(name, where, prepare, name)
    options: dict[str, Any] = {"budget": run.pick(quick=0.1, full=0.2), "warmup": 1, "flush_l2": True}
    return measure(contenders, device=run.device, **options, **columns) if contenders else None, pd.DataFrame(rows)
