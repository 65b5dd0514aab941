"""Does GPT-2 write anything different when another tokenizer prepares its prompt?"""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, Run, style
from kernelproof.lab.bench.stats import mean
from kernelproof.lab.datasets import GPT2_ON_HUB
from kernelproof.studies.gputok.contenders import OURS_LIST, Lineup
from kernelproof.studies.gputok.design import encode_as_released

RELEASED_RULE = f"{style.DESIGN}, released rule on the CPU"
PROMPT_CHARACTERS, CONTINUATION_CHARACTERS = 384, 200
FEWEST_PROMPTS = 100  # for a verdict: with fewer, one changed continuation can move a mean by the claimed limit
SCORES = ["word overlap", "character overlap", "sequence similarity"]
_BATCH = 64

Prompt = tuple[int, ...]


def load_model(run: Run, name: str) -> Any:
    """None if the default model's weights are neither on disk nor to be fetched. Any other must load."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        if name != GPT2_ON_HUB or run.was_given("model"):
            raise ValueError(f"model: the weights of {name} cannot be loaded: {error}") from None
        note = "GPT-2's weights could not be fetched from the hub, so nothing is generated"
        run.fall_back("model", note, (GPT2_ON_HUB, "model.safetensors"))
        return None
    run.fall_back("model", "")
    return model.to(run.device).eval()


def passages(text: str, count: int) -> list[tuple[str, str]]:
    """Prompts and their true continuations: from the starts of long lines, as in the paper, or else cut anywhere."""
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"prompts: expected a positive whole number, got {count!r}")
    size = PROMPT_CHARACTERS + CONTINUATION_CHARACTERS
    found = [line.strip() for line in text.split("\n") if len(line.strip()) >= size]
    if len(found) < count:
        found = [text[start : start + size] for start in range(0, len(text) - size + 1, size)]
    if not found:
        raise ValueError(f"corpus: a prompt and its continuation need {size} characters, and it has {len(text)}")
    return [(passage[:PROMPT_CHARACTERS], passage[PROMPT_CHARACTERS:size]) for passage in found[:count]]


def tokenize(lineup: Lineup, prompts: Sequence[str]) -> dict[str, list[Prompt]]:
    entries = {name: entry for name, entry in lineup.entries.items() if name != OURS_LIST}
    ids = {name: [tuple(entry.ids(prompt)) for prompt in prompts] for name, entry in entries.items()}
    return ids | {RELEASED_RULE: [tuple(encode_as_released(prompt, lineup.ours.vocabulary)) for prompt in prompts]}


def changed_prompts(ids: Mapping[str, list[Prompt]]) -> pd.DataFrame:
    expected = ids[style.TIKTOKEN]
    rows = [(name, len(own), sum(a != b for a, b in zip(own, expected, strict=True))) for name, own in ids.items()]
    return pd.DataFrame(rows, columns=["contender", "prompts", "ids differ from tiktoken's"])


def generate(model: Any, ids: Mapping[str, list[Prompt]], new_tokens: int) -> dict[Prompt, list[int]]:
    """Greedy continuations. The same ids can only give the same one, so each distinct prompt is run once."""
    end = model.config.eos_token_id
    room = model.config.n_positions - new_tokens
    distinct = sorted({prompt for prompts in ids.values() for prompt in prompts}, key=lambda p: (len(p), p))
    written: dict[Prompt, list[int]] = {}
    for first in range(0, len(distinct), _BATCH):
        batch = distinct[first : first + _BATCH]
        width = min(len(batch[-1]), room)
        padded = torch.tensor([[-1] * (width - len(p)) + list(p[-width:]) for p in batch], device=model.device)
        output = model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=end,
        )
        written |= {
            p: [id_ for id_ in row if id_ != end] for p, row in zip(batch, output[:, width:].tolist(), strict=True)
        }
    return written


def similarity(written: str, truth: str) -> tuple[float, float, float]:
    """The three `SCORES`, from 0 to 1, ignoring case."""
    written, truth = written.lower(), truth.lower()

    def overlap(a: set[str], b: set[str]) -> float:
        return len(a & b) / max(len(a | b), 1)

    in_order = SequenceMatcher(None, written, truth, autojunk=False).ratio()
    return overlap(set(written.split()), set(truth.split())), overlap(set(written), set(truth)), in_order


def score(
    lineup: Lineup, ids: Mapping[str, list[Prompt]], written: Mapping[Prompt, list[int]], truths: Sequence[str]
) -> pd.DataFrame:
    scores = cache(similarity)  # most tokenizers lead to the same text
    rows = [
        (name, index, *scores(lineup.ours.decode(written[prompt]), truth))
        for name, prompts in ids.items()
        for index, (prompt, truth) in enumerate(zip(prompts, truths, strict=True))
    ]
    return pd.DataFrame(rows, columns=["contender", "prompt", *SCORES])


def differences(scores: pd.DataFrame) -> pd.DataFrame:
    """Each tokenizer's mean score less tiktoken's, paired by prompt."""
    by_name = {name: rows.set_index("prompt") for name, rows in scores.groupby("contender", sort=False)}
    base = by_name.pop(style.TIKTOKEN)
    rows = [(name, kind, *mean(own[kind] - base[kind])) for name, own in by_name.items() for kind in SCORES]
    return pd.DataFrame(rows, columns=["contender", "score", "difference", "low", "high"])


def largest_difference(scores: pd.DataFrame, name: str) -> Estimate:
    rows = differences(scores).query("contender == @name")
    return Estimate(*rows.loc[rows["difference"].abs().idxmax(), ["difference", "low", "high"]])


def draw(results: Results) -> Figure | None:
    if "scores" not in results.tables:
        return None
    table = differences(results.tables["scores"])
    limit = 100 * results.tables["published"]["limit"].iloc[0]
    figure, _ = plt.subplots(1, len(SCORES), figsize=(11, 3.4), sharey=True, sharex=True)
    for ax, (kind, rows) in zip(figure.axes, table.groupby("score", sort=False), strict=True):
        for y, (name, value, low, high) in enumerate(rows[["contender", "difference", "low", "high"]].to_numpy()):
            ax.errorbar(
                100 * value, y, xerr=[[100 * (value - low)], [100 * (high - value)]], fmt="o", color=style.colour(name)
            )
        ax.set_yticks(range(len(rows)), rows["contender"])
        for x in -limit, limit:
            ax.axvline(x, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: within {limit:g}")
        ax.set(title=kind.capitalize(), xlabel="% points from tiktoken", ylim=(len(rows) - 0.5, -0.5))
        ax.margins(x=0.15)
    style.legend(figure)
    return figure
