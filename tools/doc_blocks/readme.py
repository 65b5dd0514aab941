"""The README's picture and headline figures."""

import pandas as pd

from doc_blocks.record import Record
from doc_blocks.verdicts import CLAIM_COLUMNS, COMPARISON_COLUMNS, source
from kernelproof.lab.claims.findings import conditions, plain_verdict
from kernelproof.lab.claims.register import VERDICTS, load_register
from kernelproof.lab.project import SCORECARD
from kernelproof.lab.tables import markdown

# What each paper leads with, whatever the verdict.
CLAIMS = (
    *("gputok.own_reference", "gputok.gpt2_ids", "gputok.speedup_tiktoken", "gputok.speedup_hf"),
    *("flash_kmeans.lloyd_rounding", "flash_kmeans.speedup_baseline"),
    *("flash_kmeans.speedup_faiss", "flash_kmeans.speedup_cuml"),
    *("fbtriton.forward", "fbtriton.backward_best"),
    *("tlx.total", "tlx.persistent"),
)
COMPARISONS = (
    *("bpe.latency", "bpe.tokenizers_1", "bpe.every_length", "bpe.list_of_str"),
    *("kmeans.whole_fit", "kmeans.long_fit", "kmeans.hard_fit"),
    *("kmeans.assign", "kmeans.iteration", "kmeans.short_fit"),
    *("tbe.forward_family", "tbe.family"),
    *("lce.time", "lce.release", "lce.with_host"),
)
LIBRARIES = {"bpe": "Tokenizer", "kmeans": "K-means", "tbe": "Embedding bags", "lce": "Linear compression"}


def picture(record: Record) -> str:
    path = record.project.figures(record.project.newest_record(SCORECARD)) / SCORECARD / "overview.png"
    return f"![The scorecard of the recorded run]({path.relative_to(record.project.root).as_posix()})"


def claims(record: Record) -> str:
    every = record.scorecard["claims"]
    rows = every.set_index("id").loc[list(CLAIMS)]
    table = rows[list(CLAIM_COLUMNS)].rename(columns=CLAIM_COLUMNS)
    table["Run, and the main departure"] = list(map(conditions, rows.to_dict("records")))
    papers = every.groupby(every["claim"].str.partition(": ")[0], sort=False)["verdict"]
    tallies = [f"- {paper}: {_tally(verdicts)}." for paper, verdicts in papers]
    lead = f"Measured on {' and '.join(filter(None, rows['hardware'].unique()))}. Brackets give 95% intervals.\n"
    return "\n".join([lead, markdown(table), "The verdicts on all the claims:\n", *tallies])


def sources(record: Record) -> str:
    papers = load_register(record.project.claims).papers
    return "\n".join(f"- **{papers[key].paper}:** {source(record, key)}" for key in papers)


def comparisons(record: Record) -> str:
    rows = record.scorecard["comparisons"].set_index("id").loc[list(COMPARISONS)]
    rows["work"] = [f"{LIBRARIES[key.partition('.')[0]]}: {work}" for key, work in rows["work"].items()]
    table = rows[list(COMPARISON_COLUMNS)].rename(columns=COMPARISON_COLUMNS)
    return markdown(table.assign(Card=[record.card(int(name[:2])) for name in rows["notebook"]]))


def _tally(verdicts: pd.Series) -> str:
    counts = verdicts.map(plain_verdict).value_counts()
    rebuilt = verdicts.str.contains("rebuild").sum()
    tally = ", ".join(f"{kind} {counts[kind]}" for kind in VERDICTS if kind in counts)
    return tally + (f" ({rebuilt} on our rebuild)" if rebuilt else "")
