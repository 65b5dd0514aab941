"""The stages that prepare a text for the split, given what one call does with each added token."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from kernelproof.bpe.cuda.program import Rule, Step
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary


class Find(NamedTuple):
    """One pass of `kernels/find_added.cuh`."""

    rules: int
    normalized: bool
    strips: bool
    keeps_spaces: bool


class Plan(NamedTuple):
    """The addresses are of a Rule for each added token, for the kernels that search their own tiles; or else 0."""

    stages: tuple[Find | Step, ...]
    has_marks: bool
    rules: int
    allowed_rules: int  # once the text has been checked
    memory: torch.Tensor


def plan_for(
    vocabulary: Vocabulary,
    variant: Variant,
    device: torch.device,
    allowed: Collection[str],
    disallowed: Collection[str],
    continues: bool,
) -> Plan:
    given = np.array([_rule_of(token, allowed, disallowed) for token in vocabulary.added], np.uint8)
    is_allowed, is_normalized = (given & np.uint8(rule) > 0 for rule in (Rule.ALLOWED, Rule.NORMALIZED))
    disallows = bool((given & np.uint8(Rule.DISALLOWED)).any())
    memory = torch.from_numpy(np.stack([given, given * is_allowed])).to(device)
    has_marks = variant.marks_tokens and bool(is_allowed.any() or (disallows and not variant.disallows_in_tile))

    finds: list[list[Find]] = [[], []]
    for normalized in (False, True) if has_marks else ():
        rules = given[is_allowed & (is_normalized == normalized)]
        if len(rules) or (disallows and not normalized):
            strips = bool((rules & np.uint8(Rule.LSTRIP | Rule.RSTRIP)).any())
            keeps_spaces = normalized and vocabulary.metaspace == "normalizer"
            finds[normalized].append(Find(memory.data_ptr(), normalized, strips, keeps_spaces))
    *normalizer, pre_tokenizer = _rewrites(vocabulary, continues)
    in_order: list[Find | Step] = [*finds[0], *normalizer, *finds[1], pre_tokenizer]
    stages = tuple(filter(None, in_order))
    if has_marks:
        return Plan(stages, True, 0, 0, memory)
    allowed_rules = memory[1].data_ptr() if is_allowed.any() else 0
    return Plan(stages, False, memory.data_ptr() if disallows else allowed_rules, allowed_rules, memory)


def _rule_of(token: AddedToken, allowed: Collection[str], disallowed: Collection[str]) -> int:
    rule = Rule.NORMALIZED * token.normalized
    if token.content in disallowed:
        return rule + Rule.DISALLOWED
    if token.special and token.content not in allowed:
        return rule
    return (
        rule
        + Rule.ALLOWED
        + Rule.LSTRIP * token.lstrip
        + Rule.RSTRIP * token.rstrip
        + Rule.SINGLE_WORD * token.single_word
    )


def _rewrites(vocabulary: Vocabulary, continues: bool) -> list[Step]:
    """NFC, the rest of the normalizer, and the pre-tokenizer. Each can be empty."""
    nfc, metaspace, prefix = vocabulary.preparation
    normalizer = Step.METASPACE if metaspace == "normalizer" else Step(0)
    pre_tokenizer = Step.METASPACE if metaspace == "pre_tokenizer" else Step(0)
    prefixes = Step.PREFIX_TEXTS | (Step.CONTINUES if continues else Step(0))
    if prefix == "normalizer":
        normalizer |= prefixes | Step.PREFIX_AFTER_TOKENS
    elif prefix != "never":
        pre_tokenizer |= prefixes | (Step.PREFIX_AFTER_TOKENS if prefix == "always" else Step(0))
    before = [Step.NFC if nfc else Step(0), normalizer]
    steps = [*(each and each | Step.IN_NORMALIZER for each in before), pre_tokenizer]
    return steps if vocabulary.preparation.is_usually_idle else [each and each | Step.VALIDATES for each in steps]
