"""Mistral's `tekken.json`: control tokens, then as many of tiktoken's ranks as the model has rows for."""

from base64 import b64decode

from kernelproof.bpe.vocab.added_tokens import MAX_ADDED_TOKENS, AddedToken
from kernelproof.bpe.vocab.tokenizer_json import Json
from kernelproof.bpe.vocabulary import Vocabulary

# Files up to v7 do not list them.
_FIRST_CONTROLS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT]"""


def vocabulary(description: Json) -> Vocabulary:
    config, listed = description["config"], description.get("special_tokens")
    size, count = config["default_vocab_size"], config["default_num_special_tokens"]
    named = dict(enumerate(_FIRST_CONTROLS.split())) if listed is None else {t["rank"]: t["token_str"] for t in listed}
    if not max(named, default=-1) < count <= MAX_ADDED_TOKENS:
        raise ValueError(
            f"it has room for {count:,} control tokens, which must be {len(named)} to {MAX_ADDED_TOKENS:,}"
        )
    ranks = {b64decode(token["token_bytes"]): count + token["rank"] for token in description["vocab"][: size - count]}
    if len(ranks) != size - count:
        raise ValueError(f"it has {len(ranks):,} different tokens, and its config needs {size - count:,}")
    controls = [AddedToken(named.get(id_, f"<SPECIAL_{id_}>"), id_) for id_ in range(count)]
    return Vocabulary(ranks, {}, pattern=config["pattern"], added=controls)
