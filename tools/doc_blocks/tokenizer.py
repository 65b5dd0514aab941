"""The tables of gputok.md, tokenizer-speed.md and corpus.md."""

import pandas as pd

from doc_blocks.record import Record, listed, medians, shown
from kernelproof.lab.bench.stats import break_even
from kernelproof.lab.style import AUTHORS, DESIGN, OURS, TIKTOKEN
from kernelproof.studies.gputok.experiments.acceleration import side_by_side
from kernelproof.studies.gputok.experiments.first_input import FIRST_LOAD
from kernelproof.studies.gputok.experiments.parity import out_of

_CPU_PEERS = ("tokenizers 1.0", "fastokens", "gigatoken", "tiktoken")
_MOST_NAMED = 4


def released_rule(record: Record) -> str:
    """Every form of the paper's design that ran: the authors' code, our rebuild, or CPU models."""
    parity = record.table(10, "parity", text="corpus").set_index("contender")
    parity = parity[parity.index.str.startswith((AUTHORS, DESIGN, "no split", "the released"))]
    figures = parity[["tokens", "tiktoken's tokens", "mismatches"]].assign(
        share=(parity["mismatches"] / out_of(parity)).map("{:.2%}".format)
    )
    figures["decodes to the text"] = parity["decodes"].map({True: "yes", False: "no"})
    return shown(figures, "The corpus in one call")


def generation(record: Record) -> str:
    scores = record.table(13, "scores").drop(columns="prompt").groupby("contender", sort=False).mean()
    prompts = record.table(13, "prompts").set_index("contender")
    changed = prompts["ids differ from tiktoken's"].astype(str) + " of " + prompts["prompts"].astype(str)
    table = scores.map("{:.3f}".format).assign(**{"prompts with other ids": changed})
    return shown(table[table.index.str.startswith((AUTHORS, DESIGN, TIKTOKEN))], "Mean score")


def rebuild_gap(record: Record) -> str:
    gaps = record.table(11, "rebuild_gap", tokens=[256, 2048, 16_384, 131_072, 1_048_576])
    table = medians(gaps, "kernel", "tokens", of="gap_percent").map("{:+.0f}%".format, na_action="ignore")
    return shown(table, "The rebuild's time against the release's, by tokens")


def toktier(record: Record) -> str:
    return shown(medians(record.table(11, "toktier"), "contender", "tokens"), "ms, by tokens")


def one_call(record: Record) -> str:
    samples = record.table(11, "samples", tokens=[256, 2048, 16_384, 131_072, 1_048_576])
    return shown(medians(samples, "contender", "tokens"), "ms, by tokens")


def other_conditions(record: Record) -> str:
    samples = pd.concat([record.table(12, "ours"), record.table(11, "cold")])
    return listed(samples.groupby("contender", sort=False)["ms"].median().to_dict(), "ms for 131,072 tokens")


def bulk(record: Record) -> str:
    samples = record.table(14, "samples")
    rates = samples.assign(rate=samples["bytes"] / samples["seconds"] / 1e9)
    return shown(medians(rates, "contender", "text", of="rate"), "GB/s")


def extremes(record: Record) -> str:
    pieces = record.table(14, "long_pieces", bytes=1_000_000).groupby("piece")["ms"].median()
    memory = record.table(14, "samples")["working_memory"].max()
    figures = {
        "Working memory on the GPU in bulk, output aside: bytes per input byte": memory,
        "One piece of a million bytes: ms": pieces.max(),
    }
    return listed(figures, "At worst")


def by_vocabulary(record: Record) -> str:
    resident, prompts = record.table(15, "resident"), record.table(15, "latency", text="English")
    rates = resident.assign(rate=resident["bytes"] / resident["seconds"] / 1e9)
    ms = medians(prompts, "vocabulary", "contender")
    ours, peers = ms[OURS], ms.drop(columns=OURS)
    table = pd.DataFrame({"Ours, ms": ours, "Best peer, ms": peers.min(axis=1), "That peer": peers.idxmin(axis=1)})
    return shown(table.join(medians(rates, "vocabulary", "text", of="rate").add_suffix(", GB/s")), "Vocabulary")


def stand_ins(record: Record) -> str:
    notes = record.table(15, "vocabularies").set_index("vocabulary")["stand-in"].fillna("")
    return shown(notes[notes != ""].to_frame("Is"), "Stand-in")


def accelerate(record: Record) -> str:
    return shown(side_by_side(record.table(16, "accelerate")), "Tokens")


def chat(record: Record) -> str:
    return shown(medians(record.table(16, "chat"), ["messages", "ids"], "contender"), "ms, by messages and ids")


def starts(record: Record) -> str:
    seconds = medians(record.table(16, "starts"), "vocabulary", "contender", of="seconds")
    return shown(seconds.rename(columns={FIRST_LOAD: "Our first load", OURS: "Our second"}), "Seconds")


def ceilings(record: Record) -> str:
    limits = record.table(14, "ceilings", contender=["host copy to pinned", "pinned to GPU", "memory copy"])
    return listed(limits.set_index("contender")["median"].to_dict(), "Ceiling, GB/s")


def break_evens(record: Record) -> str:
    calls = {"GPT-2, ids alone": record.table(11, "samples"), "Llama 3, ids and mask": record.table(16, "prompts")}
    tokens = {
        call: {peer: break_even(samples, OURS, peer, "tokens").value for peer in _CPU_PEERS if peer in timed}
        for call, samples in calls.items()
        if (timed := set(samples["contender"]))
    }
    return shown(pd.DataFrame(tokens).T, "Tokens from which ours is quicker")


def one_prompt(record: Record) -> str:
    samples = record.table(16, "prompts", vocabulary="Llama 3", tokens=[64, 1024, 16_384, 131_072, 1_048_576])
    return shown(medians(samples, "contender", "tokens"), "ms, by tokens")


def batch(record: Record) -> str:
    return shown(medians(record.table(16, "batch"), "vocabulary", "contender"), "ms")


def parity(record: Record) -> str:
    def differences(checks: pd.DataFrame) -> str:
        parts = []
        for text, rows in checks[checks["wrong"] > 0].groupby("text", sort=False):
            most = f"up to {rows['wrong'].max():,} of {rows['texts'].max():,} " * bool(rows["texts"].max() > 1)
            names = ", ".join(rows["vocabulary"]) if len(rows) <= _MOST_NAMED else f"{len(rows)} vocabularies"
            parts.append(f"{most}{text} in {names}")
        return "; ".join(parts) or "none"

    libraries = record.table(15, "parity").groupby("contender", sort=False)
    found = {name: differences(checks) for name, checks in libraries}
    table = pd.DataFrame({"Vocabularies checked": libraries["vocabulary"].nunique(), "Texts with other ids": found})
    return shown(table, "Library")


def corpus(record: Record) -> str:
    runs = pd.concat([record.table(17, "samples"), record.table(17, "records")], ignore_index=True)
    gigabytes = runs["bytes"] / 1e9
    figures = {
        "GB/s after the imports": gigabytes / runs["seconds"],
        "GB/s for the whole process": gigabytes / runs["process_seconds"],
        "Peak host memory, GB": runs["peak_bytes"] / 1e9,
    }
    cases = [runs["file"], gigabytes.map("{:.1f} GB".format), runs["contender"]]
    return shown(pd.DataFrame(figures).groupby(cases, sort=False).median(), "File and library")
