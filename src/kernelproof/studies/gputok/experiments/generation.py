"""Does GPT-2 write anything different when another tokenizer prepares its prompt?"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from kernelproof._utils.io import atomic_write
from kernelproof.bpe import Tokenizer
from kernelproof.lab import Estimate, Row, Run, Unavailable, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.stats import mean
from kernelproof.lab.datasets import GPT2_ON_HUB
from kernelproof.studies.gputok.design.released import SEQUENCE_BYTES
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import AS_RETURNED, TokenizerProvider
from kernelproof.studies.gputok.settings import PROMPT_CHARACTERS
from kernelproof.studies.gputok.workloads import Text

RELEASED_RULE = f"{style.DESIGN}, released rule on the CPU"
CONTINUATION_CHARACTERS = 512
_SHORTEST_CONTINUATION = 21  # the authors take any line that leaves over 20 characters to continue
FEWEST_PROMPTS = 100  # for a verdict: with fewer, one changed continuation can move a mean by the claimed limit
SCORES = ["word overlap", "character overlap", "sequence similarity"]
_BATCH = 64  # or fewer, where the keys and values of long prompts do not fit the card

Ids = tuple[int, ...]


class KeptIds(TokenizerProvider):
    """What the authors' module returned on another machine, for one that has the model but cannot run the module."""

    name, make = AS_RETURNED, staticmethod(lambda source: source)

    def __init__(self, file: str) -> None:
        super().__init__()
        try:
            kept = json.loads(Path(file).expanduser().read_bytes())
            self.code, self.card, self._ids = kept["code"], kept["card"], dict(kept["ids"])
            self._cut_length = int(kept.get("cut_length", SEQUENCE_BYTES))
        except OSError as error:
            raise ValueError(f"kept_ids: cannot read {file}: {error.strerror}") from None
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"kept_ids: {file} was not written by this notebook") from None

    @classmethod
    def check(cls, file: str | None) -> None:
        """Raises unless it can be written, so that no other file is overwritten."""
        if file and ((path := Path(file).expanduser()).exists() or not path.absolute().parent.is_dir()):
            cls(file)

    @classmethod
    def write(cls, file: str, code: str, card: str, prompts: Text, ids: Sequence[Sequence[int]]) -> None:
        cls.check(file)
        made = {"code": code, "card": card, "cut_length": prompts.source.cut_length}
        with atomic_write(Path(file).expanduser()) as kept:
            kept.write(json.dumps(made | {"ids": dict(zip(prompts.content, ids, strict=True))}).encode())

    def encode(self, tokenizer: Any, text: str) -> Any:
        if tokenizer.cut_length != self._cut_length:
            raise Unavailable(f"was kept with a cut_length of {self._cut_length:,}")
        if text not in self._ids:
            raise Unavailable("was kept for other prompts")
        return self._ids[text]


class PromptIds(Encode[Text]):
    """Counts the prompts whose ids differ from tiktoken's, and keeps the ids for the model."""

    operation = "encode"

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        ids = [provider.ids(self.tokenizer(provider), prompt) for prompt in self.workload.content]
        changed = sum(a != b for a, b in zip(ids, self.source.ids(self.workload.content), strict=True))
        return {"prompts": len(ids), "ids differ from tiktoken's": changed, "ids": list(map(tuple, ids))}


def load_model(run: Run, name: str) -> Any:
    """None if the default model's weights are neither on disk nor to be fetched. Any other must load."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        if name != GPT2_ON_HUB or run.was_given("model"):
            raise ValueError(f"model: the weights of {name} cannot be loaded: {error}".partition("\n")[0]) from None
        note = "GPT-2's weights could not be fetched from the hub, so nothing is generated"
        run.fall_back("model", note, (GPT2_ON_HUB, "model.safetensors"))
        return None
    run.fall_back("model", "")
    return model.to(run.device).eval()


def passages(text: str, count: int, characters: int = PROMPT_CHARACTERS) -> list[tuple[str, str]]:
    """Prompts and their true continuations: from the starts of long lines, as in the paper, or else cut anywhere."""
    size, shortest = characters + CONTINUATION_CHARACTERS, characters + _SHORTEST_CONTINUATION
    found = [line.strip() for line in text.split("\n") if len(line.strip()) >= shortest]
    if len(found) < count:
        found = [text[start : start + size] for start in range(0, len(text) - shortest + 1, size)]
    if not found:
        raise ValueError(f"corpus: a prompt and its continuation need {shortest} characters, and it has {len(text)}")
    return [(passage[:characters], passage[characters:size]) for passage in found[:count]]


def generate(model: Any, ids: Mapping[str, list[Ids]], new_tokens: int) -> dict[Ids, list[int]]:
    """Greedy continuations. The same ids can only give the same one, so each distinct prompt is run once."""
    in_batches = partial(_generate, model, ids, new_tokens)
    return sizing.largest(sizing.ladder(_BATCH), in_batches, torch.device(model.device))[1]


def _generate(model: Any, ids: Mapping[str, list[Ids]], new_tokens: int, size: int) -> dict[Ids, list[int]]:
    end = model.config.eos_token_id
    room = model.config.n_positions - new_tokens
    written: dict[Ids, list[int]] = {}
    for batch in _batches(ids, size):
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


def _batches(ids: Mapping[str, list[Ids]], size: int) -> Iterator[list[Ids]]:
    """A batch's shape changes its rounding, so the reader's prompts join none that a verdict rests on."""
    judged = {prompt for name, prompts in ids.items() if not style.is_yours(name) for prompt in prompts}
    for group in judged, {prompt for prompts in ids.values() for prompt in prompts} - judged:
        distinct = sorted(group, key=lambda prompt: (len(prompt), prompt))
        yield from (distinct[first : first + size] for first in range(0, len(distinct), size))


def similarity(written: str, truth: str) -> tuple[float, float, float]:
    """The three `SCORES`, from 0 to 1, ignoring case."""
    written, truth = written.lower(), truth.lower()

    def overlap(a: set[str], b: set[str]) -> float:
        return len(a & b) / max(len(a | b), 1)

    in_order = _common_subsequence(written, truth) / max(len(written), len(truth), 1)
    return overlap(set(written.split()), set(truth.split())), overlap(set(written), set(truth)), in_order


def _common_subsequence(a: str, b: str) -> int:
    """The length of the longest. One integer holds a row of the usual table, with a zero bit wherever that rises."""
    places = {letter: sum(1 << at for at, other in enumerate(a) if other == letter) for letter in set(a)}
    row = everywhere = (1 << len(a)) - 1
    for letter in b:
        matches = row & places.get(letter, 0)
        row = ((row + matches) | (row - matches)) & everywhere
    return len(a) - row.bit_count()


def score(
    tokenizer: Tokenizer, ids: Mapping[str, list[Ids]], written: Mapping[Ids, list[int]], truths: Sequence[str]
) -> pd.DataFrame:
    scores = cache(similarity)  # most tokenizers lead to the same text
    rows = [
        (name, index, *scores(tokenizer.decode(written[prompt]), truth))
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
