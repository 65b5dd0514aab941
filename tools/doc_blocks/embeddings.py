"""The tables of fbtriton.md."""

import pandas as pd

from doc_blocks.record import Record, medians, shown
from kernelproof.lab.style import OURS

_REBUILD, _FBGEMM = "paper's design (rebuilt)", "FBGEMM"


def forward(record: Record) -> str:
    times = medians(record.table(30, "samples"), "case", "contender")
    checks = medians(record.table(32, "samples", work="bounds check"), "case", "contender")
    return shown(times.join(checks.add_suffix(", its check alone")), "ms forward")


def backward(record: Record) -> str:
    samples = pd.concat([record.table(31, "samples", run=[1, 16, 32, 256, 4096]), record.table(31, "middle_runs")])
    return shown(medians(samples, ["case", "work"], "contender"), "ms")


def overheads(record: Record, *work: str) -> str:
    return shown(
        medians(record.table(32, "samples", work=" ".join(work)), "contender", "case"), f"ms per {' '.join(work)}"
    )


def step(record: Record) -> str:
    return shown(medians(record.table(34, "samples", work="step"), "case", "contender"), "ms per step")


def family(record: Record) -> str:
    times = medians(pd.concat([record.table(30, "family"), record.table(34, "family")]), ["work", "case"], "contender")
    pairs = [(OURS, _FBGEMM), (OURS, _REBUILD), (_REBUILD, _FBGEMM)]
    rows = {
        f"{work}: {one} over {other}": (
            ratios.min(),
            ratios.median(),
            ratios.max(),
            f"{sum(ratios < 1)} of {len(ratios)}",
        )
        for work, cases in times.groupby("work", sort=False)
        for one, other in pairs
        if other in cases and len(ratios := (cases[other] / cases[one]).dropna())
    }
    return shown(pd.DataFrame(rows, index=["Least", "Median", "Most", "Loses in"]).T, "Speed-up")


def training(record: Record) -> str:
    losses = medians(record.table(33, "losses"), "step", "contender", of="loss")
    table = record.table(33, "samples").groupby("contender", sort=False)["ms"].median().to_frame("ms per step")
    gaps = losses.div(losses[_FBGEMM], axis=0).sub(1).abs().max()
    table["Largest gap from FBGEMM's loss, as a share"] = gaps.drop(_FBGEMM).map("{:.1e}".format)
    return shown(table, f"{len(losses)} steps, host included")


def short_step(record: Record) -> str:
    usual = record.table(34, "samples", case="uniform, bag 1", work="step with host")
    return shown(medians(pd.concat([usual, record.table(34, "host_time")]), "work", "contender"), "ms at bag 1")
