"""The tables of flash-kmeans.md and kmeans-at-scale.md."""

import pandas as pd

from doc_blocks.record import Record, medians, shown
from kernelproof.lab.claims.register import number
from kernelproof.lab.project import RECORDED
from kernelproof.lab.style import OURS
from kernelproof.studies.flash_kmeans.experiments import fits, projections
from kernelproof.studies.flash_kmeans.plots import rounding_table

_KERNELS = [OURS, "paper's design (flash-kmeans)", "flashlib", "flashlib (CuTe)"]


def rounding(record: Record, label: str) -> str:
    return shown(rounding_table(record.runs[label].table(20, "labels")).set_index("case"), "The release's labels")


def assignment(record: Record) -> str:
    samples = pd.concat(record.table(21, name, contender=_KERNELS) for name in ("samples", "between"))
    return shown(medians(samples, "case", "contender"), f"ms to assign, {record.card(21)}")


def baselines(record: Record) -> str:
    samples = _on_each_card(record, 21, "samples")
    samples = samples[(samples["data"] == "Gaussian") & (samples["dtype"] == "fp16")]
    return shown(medians(samples[samples["contender"].str.match("materialised|paper")], "contender", "card"), "ms")


def update(record: Record) -> str:
    rates = medians(record.table(22, "samples"), "case", "contender", of="gb_per_second")
    return shown(rates, f"GB/s, {record.card(22)}")


def faiss_parts(record: Record) -> str:
    return shown(medians(_on_each_card(record, 23, "faiss_parts"), "part", "card"), "ms of a FAISS GPU iteration")


def iteration(record: Record) -> str:
    samples = record.table(23, "samples", contender=[*_KERNELS, "cuML (cuVS)", "FAISS GPU"])
    return shown(medians(samples, "case", "contender"), f"ms per iteration, {record.card(23)}")


def short_fits(record: Record) -> str:
    samples = record.table(
        23, "samples", contender=[OURS, "flashlib", "flashlib (CuTe)"], k=1024, batch=1, data="Gaussian"
    )
    fits = pd.concat(
        samples.assign(ms=samples[f"seconds_{fit}"] * 1e3, iterations=samples[fit].map("{:.0f} iterations".format))
        for fit in ("short", "long")
    ).sort_values("n", kind="stable")
    return shown(medians(fits, ["case", "iterations"], "contender").dropna(), f"ms per fit, {record.card(23)}")


def seeding(record: Record) -> str:
    times = medians(record.table(23, "seeding"), "case", "contender")
    return shown(times, f"ms to seed and iterate once, {record.card(23)}")


def whole_fits(record: Record, *tables: str) -> str:
    samples = pd.concat(record.table(26, name) for name in tables)
    times = medians(samples, "case", "contender")
    speedups = fits.gains(samples).set_index("case").iloc[:, :1].map(lambda gain: f"{number(gain)}×", "ignore")
    return shown(_by_set(times.join(speedups.add_prefix("Ours "))), f"ms per fit, {record.card(26)}")


def fit_quality(record: Record, *tables: str) -> str:
    """Ours is one column, since its pruned and unpruned fits have the same bits."""
    checks = pd.concat(record.table(26, name) for name in tables).query("contender != @fits.UNPRUNED")
    inertias = checks["excess"].map("{:+z,.2f}%".format).where(checks["contender"] != OURS, checks["inertia"].map(_sum))
    cells = checks.assign(cell=(100 * checks["wrong"] / checks["checked"]).map(_share) + "; " + inertias)
    table = cells.pivot_table("cell", "case", "contender", aggfunc="first", sort=False)
    return shown(_by_set(table), "Wrong labels; inertia")


def pruning_cost(record: Record) -> str:
    samples = record.table(26, "noise")
    costs = fits.pruning_cost(samples).set_index("case")
    cost = costs.apply(lambda row: "{:+z.1f}% [{:+z.1f}%, {:+z.1f}%]".format(*row), axis=1)
    return shown(_by_set(medians(samples, "case", "contender").assign(Cost=cost)), f"ms per fit, {record.card(26)}")


def out_of_core(record: Record) -> str:
    tables, card = _streamed(record).items(), record.card(25)
    return "\n".join(shown(medians(rows, "case", "contender"), f"ms for {timed}, {card}") for timed, rows in tables)


def out_of_core_settings(record: Record) -> str:
    pilot = record.table(25, "pilot", k=[16_384, 32_768]).set_index(["case", "contender"])
    return shown(pilot[["ms", "drift"]].set_axis(["ms per iteration", "Drift"], axis=1), "One timing each")


def extrapolated(record: Record, label: str) -> str:
    tables = _streamed(record.runs[label]).items()
    scaled = pd.concat(projections.extrapolated(rows).assign(timed=timed) for timed, rows in tables)
    scaled["contender"] = scaled["contender"].str.partition(",")[0]
    return shown(
        medians(scaled, ["timed", "K"], "contender", of="extrapolated seconds"), f"Seconds by K, {RECORDED[label]}"
    )


def first_result(record: Record) -> str:
    steps = _on_each_card(record, 24, "steps").query("step != 'import'")
    return "\n".join(
        shown(medians(rows, "contender", "step", of="seconds"), f"Seconds on the {card}: {case}")
        for (card, case), rows in steps.groupby(["card", "case"], sort=False)
    )


def overlap(record: Record) -> str:
    samples = record.table(25, "overlap")
    fits = samples.assign(ms=samples["seconds_short"] * 1e3).dropna(subset="ms")
    overheads = medians(record.table(25, "overheads"), "memory", "case", of="times that")
    tables = [
        shown(medians(samples, "contender", "case"), "ms per iteration"),
        shown(overheads, "Times the slower of copy and compute"),
        shown(medians(fits, "contender", "case"), "ms for the shorter fit"),
    ]
    return "\n".join(tables)


def _by_set(table: pd.DataFrame) -> pd.DataFrame:
    """Shorter names, as the page gives the usual number of iterations."""
    return table.rename(index=lambda case: case.removesuffix(", 25 iterations"), columns={_KERNELS[1]: "flash-kmeans"})


def _share(percent: float) -> str:
    return f"{percent:.2g}%" if 0 < percent < 10 else f"{percent:.0f}%" if percent else "0"


def _sum(inertia: float) -> str:
    return f"{inertia:.4g}"


def _on_each_card(record: Record, notebook: int, name: str) -> pd.DataFrame:
    runs = reversed(record.runs.items())  # the paper's card first
    return pd.concat(run.table(notebook, name).assign(card=RECORDED[label]) for label, run in runs)


def _streamed(record: Record) -> dict[str, pd.DataFrame]:
    tables = {"a further iteration": "race", "a call of one iteration": "calls"}
    return {timed: record.table(25, name) for timed, name in tables.items()}
