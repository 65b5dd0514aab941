"""The tables of flash-kmeans.md and kmeans-at-scale.md."""

import pandas as pd

from doc_blocks.record import Record, listed, medians, shown
from kernelproof.lab.style import OURS

_RELEASE = "paper's design (flash-kmeans)"


def assignment(record: Record) -> str:
    samples = pd.concat([record.table(21, "samples"), record.table(21, "between")])
    timed = samples[samples["contender"].isin([OURS, _RELEASE, "flashlib", "flashlib (CuTe)", "materialised"])]
    return shown(medians(timed, "case", "contender"), "ms to assign")


def update(record: Record) -> str:
    return shown(medians(record.table(22, "samples"), "case", "contender", of="gb_per_second"), "GB/s")


def faiss_parts(record: Record) -> str:
    return listed(record.table(23, "faiss_parts").set_index("part")["ms"].to_dict(), "ms of a FAISS GPU iteration")


def iteration(record: Record) -> str:
    samples = record.table(23, "samples", contender=[OURS, "flashlib", _RELEASE, "FAISS GPU"])
    return shown(medians(samples, "case", "contender"), "ms per iteration")


def short_fits(record: Record) -> str:
    samples = record.table(23, "samples", contender=[OURS, "flashlib"], k=1024, batch=1, data="Gaussian")
    fits = pd.concat(
        samples.assign(ms=samples[f"seconds_{fit}"] * 1e3, iterations=samples[fit].map("{:.0f} iterations".format))
        for fit in ("short", "long")
    ).sort_values("n", kind="stable")
    return shown(medians(fits, ["case", "iterations"], "contender").dropna(), "ms per fit")


def seeding(record: Record) -> str:
    return shown(medians(record.table(23, "seeding"), "case", "contender"), "ms to seed and iterate once")


def out_of_core(record: Record) -> str:
    return shown(medians(record.table(25, "race"), "case", "contender"), "ms per iteration")


def out_of_core_settings(record: Record) -> str:
    pilot = record.table(25, "pilot", k=[16_384, 32_768]).set_index(["case", "contender"])
    return shown(pilot[["ms", "drift"]].set_axis(["ms per iteration", "Drift"], axis=1), "One timing each")


def extrapolated(record: Record) -> str:
    seconds = medians(record.table(25, "extrapolated"), "K", "contender", of="extrapolated seconds")
    return shown(seconds, "Seconds an iteration, by K")


def first_result(record: Record) -> str:
    steps = record.table(24, "steps", step=["first assignment", "assignment at another N", "first fit"])
    return shown(medians(steps, "contender", "step", of="seconds"), "Seconds, one sample each")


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
