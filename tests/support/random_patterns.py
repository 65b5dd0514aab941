"""Seeded random regexes and pre-tokenizers, and the pieces that tiktoken and tokenizers make with them."""

import json
from itertools import combinations

import tiktoken
from tokenizers import Tokenizer, models

from kernelproof.bpe.pretokenize.steps import BEHAVIORS

# Several lengths of UTF-8, odd case foldings, and bytes that are digits or punctuation in the byte-level alphabet.
ALPHABET = "aaabbAsStkK\u212aſßéÉσςΣ112²٣  \n\n\r\u3000.'-_^]{水乲の\u0301\u200d¡🙂\U00011de0"

_LITERALS = [*"aaabbAsStkéσ1²水' _", r"\n", "\n", r"\r", r"\.", r"\-", r"\]", r"\x61", r"\x{6c34}", r"\u00e9", "Ġ", "Â"]
_CLASSES = [
    *(rf"\{letter}" for letter in "dDwWsSsSh"),
    *(rf"\p{{{name}}}" for name in ["L", "L", "Lu", "Ll", "Lo", "N", "No", "M", "P", "S", "Z", "Cf", "Han", "Greek"]),
    *[r"\P{L}", r"\P{Lu}", r"\p{^N}", r"\p{Lowercase_Letter}"],
]
_RANGES = ["a-z", "A-Z", "a-b", "0-9", "!-/", "一-龥", r"\x{80}-\x{ff}", "α-ω"]
_REPEATS = [*"??**++++", "{2}", "{1}", "{1,3}", "{0,2}", "{2,}", "{,2}"]
_ANCHORS = ["^", "$", "$", r"\A", r"\z", r"\Z", r"\b", r"\B"]


def _brackets(rng, depth):
    def operand():
        kinds = rng.choices([_LITERALS, _CLASSES, _RANGES, None], [3, 3, 2, depth], k=rng.randint(1, 3))
        return "".join(rng.choice(kind) if kind else _brackets(rng, depth - 1) for kind in kinds)

    operands = "&&".join(operand() for _ in range(rng.choice([1, 1, 1, 2])))
    return f"[{rng.choice(['', '', '^'])}{operands}{rng.choice(['', '', '', '', '-'])}]"


def _one_character(rng):
    return rng.choice([*rng.sample(_LITERALS, 4), *rng.sample(_CLASSES, 3), _brackets(rng, 1), _brackets(rng, 1), "."])


def _item(rng, depth):
    kind = rng.choices(["character", "group", "ahead", "behind", "anchor"], [14, 3 * depth, depth, 0.6, 0.8])[0]
    if kind == "anchor":
        return rng.choice(_ANCHORS)
    if kind == "behind":
        return f"(?<{rng.choice('=!')}{_one_character(rng)})"
    if kind == "ahead":
        return f"(?{rng.choice('=!')}{_choice(rng, depth - 1)})"
    opening = rng.choice(["", "?:", "?:", "?i:", "?i:", "?>", "?m:", "?-i:"])
    atom = _one_character(rng) if kind == "character" else f"({opening}{_choice(rng, depth - 1)})"
    return atom + (rng.choice(_REPEATS) + rng.choice(["", "", "", "?", "+"]) if rng.random() < 0.45 else "")


def _choice(rng, depth):
    def branch():
        return "".join(_item(rng, depth) for _ in range(rng.choice([1, 1, 2, 2, 3])))

    shared = _item(rng, 0) if rng.random() < 0.1 else ""  # engines like to factor out a common prefix
    return "|".join(shared + branch() for _ in range(rng.choice([1, 1, 2, 3])))


def regex(rng):
    return rng.choice([""] * 12 + ["(?i)", "(?m)"]) + _choice(rng, rng.choice([0, 1, 1, 2]))


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(use_regex=False):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def steps(rng):
    def step():
        behavior, invert = rng.choices(BEHAVIORS, [6, 0.3, 2, 2, 2])[0], rng.random() < 0.3
        string = "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 1, 2, 2])))
        return rng.choice([
            *(split(regex(rng), behavior, invert) for _ in range(5)),
            split(string, behavior, invert, "String"),
            {"type": "Digits", "individual_digits": invert},
            {"type": "Punctuation", "behavior": behavior},
        ])  # fmt: skip

    chosen = [step() for _ in range(rng.choice([1, 1, 2, 3]))]
    chosen.insert(rng.choice([len(chosen), rng.randint(0, len(chosen))]), byte_level(rng.random() < 0.2))
    return chosen


def texts(rng, count):
    return [
        "".join(rng.choices(rng.sample(ALPHABET, rng.choice([2, 4, 12])), k=rng.randint(1, 12))) for _ in range(count)
    ]


def pre_tokenizer(steps):
    description = json.loads(Tokenizer(models.BPE()).to_str())
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return Tokenizer.from_str(json.dumps(description)).pre_tokenizer


def sizes_by_tokenizers(steps, texts):
    """Each piece's size in bytes."""
    pieces_of = pre_tokenizer(steps).pre_tokenize_str
    return [[len(piece) for piece, _ in pieces_of(text)] for text in texts]


def sizes_by_tiktoken(regex, texts):
    """Any piece of these texts is one token."""
    parts = {text[start:end].encode() for text in texts for start, end in combinations(range(len(text) + 1), 2)}
    tokens = sorted(parts)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("pieces", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
    return [[len(tokens[rank]) for rank in encoding.encode_ordinary(text)] for text in texts]
