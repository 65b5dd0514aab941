"""The README's picture and headline figures."""

import pandas as pd

from doc_blocks.record import Record
from doc_blocks.verdicts import CLAIM_COLUMNS, COMPARISON_COLUMNS
from kernelproof.lab.claims.register import FAILS, HOLDS, NOT_TESTED, WEAKER
from kernelproof.lab.project import REFERENCE, SCORECARD
from kernelproof.lab.tables import markdown

# What each paper leads with, whatever the verdict.
CLAIMS = (
    *("gputok.parity", "gputok.speedup_tiktoken", "gputok.speedup_hf"),
    *("flash_kmeans.lloyd", "flash_kmeans.speedup_baseline", "flash_kmeans.speedup_faiss"),
    *("fbtriton.forward", "fbtriton.backward"),
    *("tlx.total", "tlx.persistent"),
)
COMPARISONS = (
    *("bpe.latency", "bpe.every_length", "bpe.list_of_str"),
    *("kmeans.assign", "kmeans.iteration", "kmeans.short_fit"),
    *("tbe.forward_family", "tbe.family"),
    *("lce.time", "lce.with_host"),
)
LIBRARIES = {"bpe": "Tokenizer", "kmeans": "K-means", "tbe": "Embedding bags", "lce": "Linear compression"}


def picture(record: Record) -> str:
    path = record.project.figures(REFERENCE) / SCORECARD / "overview.png"
    return f"![The scorecard of the recorded run]({path.relative_to(record.project.root).as_posix()})"


def claims(record: Record) -> str:
    every = record.scorecard["claims"]
    rows = every.set_index("id").loc[list(CLAIMS)]
    papers = every.groupby(every["claim"].str.partition(": ")[0], sort=False)["verdict"]
    tallies = [f"- {paper}: {_tally(verdicts, HOLDS, WEAKER, FAILS, NOT_TESTED)}." for paper, verdicts in papers]
    table = markdown(rows[list(CLAIM_COLUMNS)].rename(columns=CLAIM_COLUMNS))
    return "\n".join(
        [f"{_measured_on(rows)} Brackets give 95% intervals.\n", table, "The verdicts on all the claims:\n", *tallies]
    )


def comparisons(record: Record) -> str:
    rows = record.scorecard["comparisons"].set_index("id").loc[list(COMPARISONS)]
    rows["work"] = [f"{LIBRARIES[key.partition('.')[0]]}: {work}" for key, work in rows["work"].items()]
    return f"{markdown(rows[list(COMPARISON_COLUMNS)].rename(columns=COMPARISON_COLUMNS))}\n{_measured_on(rows)}"


def _measured_on(rows: pd.DataFrame) -> str:
    return f"Measured on {' and '.join(filter(None, rows['hardware'].unique())) or 'no machine yet'}."


def _tally(verdicts: pd.Series, *kinds: str) -> str:
    counts = {kind: verdicts.str.startswith(kind).sum() for kind in kinds}
    return ", ".join(f"{kind} {count}" for kind, count in counts.items() if count)
