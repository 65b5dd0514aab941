"""What a post-processor puts around one text or two, found by running it."""

from functools import lru_cache
from typing import Any, NamedTuple

from kernelproof.bpe.accelerated.backends import with_only
from kernelproof.bpe.conventions import Part


class Template(NamedTuple):
    parts: list[Part]
    n_sequences: int
    post_processor: Any  # a copy that nobody changes


@lru_cache(maxsize=256)
def template_of(post_processor: bytes | None, has_pairs: bool, add_special_tokens: bool) -> Template | None:
    """From a post-processor's JSON. None if it drops or repeats a text, or miscounts its own tokens."""
    probe = with_only("post_processor", post_processor)
    row = probe.encode("first", "second" if has_pairs else None, add_special_tokens=add_special_tokens)
    parts = [
        Part(None, id_, type_id) if is_added else Part(id_, 0, type_id)
        for id_, type_id, is_added in zip(row.ids, row.type_ids, row.special_tokens_mask, strict=True)
    ]
    texts = sorted(part.text for part in parts if part.text is not None)
    counted = probe.num_special_tokens_to_add(has_pairs) if add_special_tokens else 0
    if texts != list(range(1 + has_pairs)) or counted != len(parts) - len(texts):
        return None
    return Template(parts, row.n_sequences, probe.post_processor)
