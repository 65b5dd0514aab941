"""Compiles each setting of step 3 that a card gets, at Meta's shape. Every launch is held to the card's limits."""

import sys

import compile_only
import torch

from kernelproof.studies.tlx import design
from kernelproof.studies.tlx.workloads import Shape, generate

card = compile_only.pretend(int(sys.argv[1]))
facts, inputs = design.card_of(None), generate(Shape(batch=2), torch.device("cpu"), padded=True)
usual, wide = design.fused_settings(facts), design.wide_fused_settings(facts)
assert (len(usual), bool(wide)) == ((1, False) if card.architecture == 75 else (5, True))
assert card.architecture != 90 or (*usual, *wide) == (*design.FUSED_SETTINGS, *design.WIDE_FUSED_SETTINGS)
for settings in *usual, *wide:
    design.fused(*inputs, settings)
assert len(card.compiled) == len(usual) + len(wide)
