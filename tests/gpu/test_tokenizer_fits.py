"""Every launch of the tokenizer, of GPUTOK's rebuild and of notebook 02 fits every card. That needs no driver."""

import re
from pathlib import Path
from types import SimpleNamespace

import notebook_cells
import numpy as np
import pytest
import torch
from host_stream import kernel_names
from marks import on_every_card
from triton_scripts import require_compilers

from kernelproof.bpe.cuda import program, upload
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.cuda.plan import Find, Plan
from kernelproof.bpe.cuda.program import HUGE_SEGMENT, LONG_SEGMENT, PinnedSummary, Step, Summary
from kernelproof.bpe.cuda.stages import Engine, TiledText
from kernelproof.bpe.cuda.string_memory import all_code_points
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.texts import MAX_BYTES
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program
from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.studies.gputok.design.rebuild import PaperTokenizer
from kernelproof.studies.gputok.design.released import LONGEST_CUT, SEQUENCE_BYTES

LARGE = Variant(wide_codes=True, split_by_automaton=True)
METASPACE = Variant(renumbered=True, unsplit=True, by_characters=True, marks_tokens=True)
VARIANTS = {
    "GPT-2": Variant(),
    "o200k": LARGE,
    "Llama 3": LARGE._replace(renumbered=True, whole_only_tokens=True),
    "Qwen": LARGE._replace(applies_nfc=True),
    "RoBERTa": Variant(renumbered=True, strips_space=True, marks_tokens=True),
    "Llama 2": METASPACE._replace(adds_prefix=True),
    "Gemma": METASPACE._replace(wide_codes=True),
    "DeepSeek": LARGE._replace(marks_tokens=True, special_bytes=64),
    "SmolLM2": Variant(split_by_automaton=True, drops_bytes=True),
    "every feature": Variant(*[True] * 7, adds_prefix=True, marks_tokens=True, special_bytes=64),
}
BYTES = Vocabulary({bytes([byte]): byte for byte in range(256)} | {b"ab": 256}, {})


@pytest.fixture
def card(architecture, monkeypatch):
    require_compilers()
    from compile_only import Card

    card = Card(architecture)
    monkeypatch.setattr(streams, "current_stream", lambda device: card)
    return card


def launched(card):
    return {launch.usage.name for launch in card.launches}


@pytest.mark.parametrize(
    ("architecture", "name"), on_every_card(*VARIANTS, in_ci=[(75, "every feature"), (90, "Llama 2"), (120, "GPT-2")])
)
def test_the_tokenizer(card, name, monkeypatch):
    """No kernel runs, so each stage is called with the summary that would send a text to it."""
    # These have no cap on registers, and ptxas itself trades a few spills for another resident block.
    card.allowed_spills = dict.fromkeys(["tile_transitions", "find_added", "measure_rewrite", "write_rewrite"], 64)
    # Where several blocks are resident, the automaton's 16 states per thread pass their share of the registers.
    variant = VARIANTS[name]
    if variant.split_by_automaton and card.architecture in ((90, 100) if variant.wide_codes else (80, 90, 100, 120)):
        card.allowed_spills["encode_tiles"] = 48 if variant.wide_codes else 192
    kernels, tile = program.kernels_for(variant, card.shared_per_multiprocessor), program.tile_bytes(variant)
    engine = Engine(kernels, 0, tile, variant.slot_bytes, PinnedSummary(card))
    for length in 0, 1, tile - 1, tile, HUGE_SEGMENT + 1, 2**31 + 1, MAX_BYTES:
        tiled = TiledText(engine, card, upload.resident(card.empty(length)), Plan((), True, 0, 0, None), True)
        tiled.find(Find(0, False, True, False))
        tiled.encode()
        tiled.rewrite(Step.NFC, tiled.measure_rewrite(Step.NFC), Summary(length, length, 0, 0, 0))
        tiled.finish(Summary(length, length, length // LONG_SEGMENT, 0, 0))
        tiled.finish(Summary(length, length, 0, 0, 0, unresolved=1))
        tiled.gather(card.empty(length, torch.int32), 0)

    uploader = upload.TextUploader(card, engine.summary, kernels)
    for characters in upload.HOST_ENCODED_CHARACTERS + 1, upload.SHORT_BYTES // 2, upload.SHORT_BYTES // 2 + 1:
        uploader.single(card, "é" * characters)
        uploader.batch(card, all_code_points(["é" * characters, ""]))

    monkeypatch.setattr(program, "kernels_for", lambda *arguments: kernels)
    for size in 1, 2**32 + 1:
        rows = SimpleNamespace(size=size, lengths=[size], counts=[0], parts=[0], packed=lambda: np.zeros(1))
        GpuEncoder(BYTES, card.device).pad_rows(rows, card.empty(1, torch.int32), None, ["input_ids"])

    assert launched(card) == set(kernel_names(kernels))
    for launch in card.launches:  # registers are not held back for blocks that cannot be resident
        assert launch.resident >= launch.usage.min_blocks, launch


@pytest.mark.parametrize(
    ("architecture", "cut_length"),
    on_every_card(1, SEQUENCE_BYTES, LONGEST_CUT, in_ci=[(75, LONGEST_CUT), (120, SEQUENCE_BYTES)]),
)
def test_the_rebuild(card, cut_length):
    tokenizer = PaperTokenizer(BYTES, card.device, cut_length)
    for kernel in "baseline", "shift", "optimised":
        for length in 1, cut_length, 70 * cut_length + 1:
            tokenizer.encode("a" * length, kernel, "pool")
    assert launched(card) == {"merge_baseline", "merge_shift", "merge_optimised"}


@pytest.mark.parametrize(("architecture", "longest"), on_every_card(256, LONGEST_CUT, in_ci=[(75, LONGEST_CUT)]))
def test_the_notebook_s_kernels(card, longest, tmp_path):
    def cuda_kernel(source, name, device):
        (path := tmp_path / f"{name}.cu").write_text(source, encoding="utf-8")
        return lambda *arguments, **options: card.launch(Program(path, {}), name, *arguments, **options)

    cells = code_cells(Path(__file__).parents[2] / "notebooks" / "02_build_bpe.ipynb")
    (lookup,) = re.findall(r'(?s)LOOKUP = r"""(.*?)"""', "".join(cell.source for cell in cells))
    names = {"torch": torch, "cuda_kernel": cuda_kernel, "run": card, "LOOKUP": lookup}
    names |= dict.fromkeys(["byte_table", "merge_table"])
    for cell in cells:
        if "cuda_kernel(" in cell.source:
            notebook_cells.execute(cell.source, names)
    for texts in 1, 129:
        for launcher in "block_per_text", "thread_per_text":
            names[launcher](card.empty(texts * longest), torch.arange(texts + 1) * longest, longest)
    assert launched(card) == {"block_per_text", "thread_per_text"}
