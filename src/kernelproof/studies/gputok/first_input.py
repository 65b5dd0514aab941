"""The time from Python strings to a model's `input_ids` and `attention_mask` on the device."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tiktoken
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kernelproof._utils.arrays import as_tensor
from kernelproof.bpe import Tokenizer
from kernelproof.lab import Contender, Results, Run, break_even, display, measure, milliseconds, speedup, style
from kernelproof.lab.bench.processes import outputs_in_turn
from kernelproof.lab.bench.tidy import fastest
from kernelproof.lab.bench.timing import FEW_SAMPLES
from kernelproof.studies.gputok.by_vocabulary import Field, dots
from kernelproof.studies.gputok.contenders import HUGGING_FACE_BACKEND, require
from kernelproof.studies.gputok.vocabularies import Source

Inputs: TypeAlias = tuple[torch.Tensor, torch.Tensor]
Flat: TypeAlias = tuple[NDArray[Any], NDArray[Any]]  # ids end to end, and the number for each text

TEXT_CHARACTERS = 1024
PAD_ID = 0
GIGATOKEN_PADDED = f"{style.GIGATOKEN} (its own padding)"
_SLOW_ABOVE_TOKENS = 131_072  # one call to Hugging Face then takes seconds
_START = """
import sys, time, torch
print(flush=True)
if not sys.stdin.readline():
    sys.exit()
began = time.perf_counter()
from kernelproof import Tokenizer
getattr(Tokenizer, sys.argv[1])(*sys.argv[2:])("hello", return_tensors="pt").input_ids.tolist()
print(time.perf_counter() - began)
"""


def calls(run: Run, field: Field, with_transformers: bool = True) -> dict[str, Callable[[list[str]], Inputs]]:
    """Each library's quickest way. All but transformers send their ids up unpadded, and torch pads them there."""
    from transformers import PreTrainedTokenizerFast

    def through(tokenizer: Any) -> Callable[[list[str]], Inputs]:
        def call(texts: list[str]) -> Inputs:
            options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "verbose": False}
            inputs = tokenizer(texts, return_tensors="pt", **options)
            return inputs["input_ids"].to(run.device), inputs["attention_mask"].to(run.device)

        tokenizer.pad_token_id = PAD_ID
        return call

    def from_flat(encode: Callable[[Any, list[str]], Flat], instance: Any) -> Callable[[list[str]], Inputs]:
        return lambda texts: _pad(*encode(instance, texts), run.device)

    flat = {style.TIKTOKEN: _tiktoken, style.GIGATOKEN: _gigatoken, style.FASTOKENS: _fastokens}
    found = {
        style.OURS: through(field.ours),
        HUGGING_FACE_BACKEND: from_flat(_backend, field.source.backend),
        **{name: from_flat(flat[name], entry.instance) for name, entry in field.entries.items() if name in flat},
    }
    if with_transformers:
        found[style.HUGGING_FACE] = through(PreTrainedTokenizerFast(tokenizer_file=str(field.source.file)))
    if style.GIGATOKEN in found:
        found[GIGATOKEN_PADDED] = partial(_gigatoken_padded, field.entries[style.GIGATOKEN].instance, run.device)
    return found


def _from_lists(rows: Sequence[list[int]]) -> Flat:
    lengths = np.array(list(map(len, rows)))
    return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths


def _tiktoken(encoding: Any, texts: list[str]) -> Flat:
    if len(texts) == 1:
        return (ids := encoding.encode_to_numpy(texts[0], disallowed_special=())), np.array([len(ids)])
    return _from_lists(encoding.encode_ordinary_batch(texts, num_threads=4))  # more only contend for the GIL


def _backend(backend: Any, texts: list[str]) -> Flat:
    return _from_lists([row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)])


def _gigatoken(tokenizer: Any, texts: list[str]) -> Flat:
    if len(texts) == 1:
        return (ids := tokenizer.encode(texts[0])), np.array([len(ids)])
    layout = tokenizer.encode_batch(texts).layout
    return layout.content.data, np.diff(layout.offsets.data)


def _fastokens(tokenizer: Any, texts: list[str]) -> Flat:
    ids, offsets = tokenizer.encode_batch_flat(texts)
    return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))


def _gigatoken_padded(tokenizer: Any, device: torch.device, texts: list[str]) -> Inputs:
    ids, lengths = tokenizer.encode_batch_padded(texts, PAD_ID)
    return _upload(ids, device).long(), _mask(lengths, ids.shape[1], device).long()


def _upload(ids: NDArray[Any], device: torch.device) -> torch.Tensor:
    return as_tensor(ids.view(np.int32), "ids").to(device)


def _mask(lengths: NDArray[Any], width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device) < torch.from_numpy(lengths).to(device)[:, None]


def _pad(ids: NDArray[Any], lengths: NDArray[Any], device: torch.device) -> Inputs:
    flat = _upload(ids, device).long()
    if len(lengths) == 1:
        return flat[None], torch.ones_like(flat)[None]
    mask = _mask(lengths, int(lengths.max()), device)
    return torch.full(mask.shape, PAD_ID, device=device).masked_scatter_(mask, flat), mask.long()


def _checked(run: Run, field: Field, ways: dict[str, Any], texts: list[str]) -> dict[str, Contender]:
    """A peer with other ids is left out; ours must have the right ones."""
    rows = [torch.tensor(ids, dtype=torch.int64) for ids in field.source.ids(texts)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD_ID)
    mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
    right = {}
    for name, call in ways.items():
        if all(torch.equal(got.cpu(), expected) for got, expected in zip(call(texts), (ids, mask), strict=True)):
            right[name] = Contender(call)
        else:
            require(name != style.OURS, f"{name} with {field.name}")
            display.note(f"Left out: {name} gives other ids than {field.source.library} for {field.name}.")
    return right


def prompts(run: Run, field: Field, text: str, lengths: Sequence[int]) -> pd.DataFrame:
    parts, every_way = [], calls(run, field)
    for tokens, window in field.windows(text, lengths).items():
        slow = [style.HUGGING_FACE, HUGGING_FACE_BACKEND] if tokens > _SLOW_ABOVE_TOKENS else []
        ways = {name: call for name, call in every_way.items() if name not in [*slow, GIGATOKEN_PADDED]}
        options: dict[str, Any] = {"samples": 48, "warmup": 16, "burst": 8, "budget": 0.2, "at_least": FEW_SAMPLES}
        contenders, inputs = _checked(run, field, ways, [window(0)]), lambda call, window=window: [window(call)]
        parts.append(
            measure(contenders, device=run.device, inputs=inputs, tokens=tokens, vocabulary=field.name, **options)
        )
    return pd.concat(parts, ignore_index=True)


def batch(run: Run, field: Field, text: str, count: int, with_transformers: bool = True) -> pd.DataFrame:
    """Evenly spaced texts, as new strings for every call. transformers takes a second for each."""
    pool = field.usable(text)
    pool *= 1 + TEXT_CHARACTERS // len(pool)
    starts = np.linspace(0, len(pool) - TEXT_CHARACTERS, count).astype(int)
    encoded = [pool[start : start + TEXT_CHARACTERS].encode() for start in starts]

    def texts(_: int) -> list[str]:
        return [data.decode() for data in encoded]

    contenders = _checked(run, field, calls(run, field, with_transformers), texts(0))
    options: dict[str, Any] = {"samples": 32, "warmup": 3, "burst": 8, "budget": 0.25, "at_least": FEW_SAMPLES}
    return measure(contenders, device=run.device, inputs=texts, vocabulary=field.name, texts=count, **options)


def leads(samples: pd.DataFrame) -> pd.DataFrame:
    """For each vocabulary, our speed-up over the fastest other library."""
    rows = []
    for name, group in samples.groupby("vocabulary", sort=False):
        peer = fastest(group[group["contender"] != style.OURS])
        rows.append((name, peer, *speedup(group, style.OURS, peer)))
    return pd.DataFrame(rows, columns=["vocabulary", "fastest peer", "speedup", "low", "high"])


def level_from(samples: pd.DataFrame) -> pd.DataFrame:
    """The length from which ours stays level with each peer, or ahead."""
    peers = samples.loc[samples["contender"] != style.OURS, "contender"].unique()
    rows = [(peer, *break_even(samples, style.OURS, peer, "tokens")) for peer in peers]
    return pd.DataFrame(rows, columns=["peer", "tokens", "low", "high"])


def second_start(run: Run, field: Field | Sequence[Field], samples: int) -> pd.DataFrame:
    """In new processes, up to the first result. They all import torch at once, untimed, and then take turns."""
    rows, commands = [], []
    for each in field if isinstance(field, Sequence) else [field]:
        call, name = _way_to_load(each.source)
        getattr(Tokenizer, call)(name, run.device).encode("fills the caches")
        rows += [{"vocabulary": each.name, "contender": style.OURS, "call": call}] * samples
        commands += [[sys.executable, "-c", _START, call, name, str(run.device)]] * samples
    return pd.DataFrame(rows).assign(seconds=list(map(float, outputs_in_turn(commands))))


def _way_to_load(source: Source) -> tuple[str, str]:
    """Tokenizer's method and its argument: the vocabulary's name, if it has one."""
    if source.pretrained is None and source.name in tiktoken.list_encoding_names():
        return "from_tiktoken", source.name
    return "from_pretrained", source.pretrained or str(source.file)


def draw_prompts(results: Results) -> Figure:
    samples = results.tables["prompts"]
    table = milliseconds(samples, "tokens")
    figure, ax = plt.subplots(figsize=(9, 4.8))
    second_call = table["contender"] == HUGGING_FACE_BACKEND
    style.lines(ax, table[~second_call], "tokens")
    style.lines(ax, table[second_call], "tokens", linestyle="--", markerfacecolor="white")
    style.log_axis(ax, "x")
    style.log_axis(ax, "y")
    title = f"From a prompt to the model's input: {samples['vocabulary'].iloc[0]}"
    ax.set(title=title, xlabel="tokens in the prompt", ylabel="milliseconds")
    ax.legend(fontsize="small")
    return figure


def draw_batch(results: Results) -> Figure:
    samples = results.tables["batch"]
    figure, ax = plt.subplots(figsize=(9, 2.2 + 0.3 * samples["vocabulary"].nunique()))
    dots(ax, milliseconds(samples, "vocabulary"))
    ax.set(title=f"{samples['texts'].iloc[0]:,} texts of 1 KB to padded tensors", xlabel="milliseconds")
    style.legend(figure)
    return figure
