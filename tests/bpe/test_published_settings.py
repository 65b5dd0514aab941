"""With the settings beside its file, each family gives AutoTokenizer's template, offsets and decoded text."""

import functools

import pytest
from marks import thorough
from samples import rows_to_decode, with_added_tokens
from transformers import AutoTokenizer

from kernelproof import Tokenizer

# test_transformers_call.py covers GPT-2, RoBERTa, SmolLM2, Llama 3 and Qwen.
THOROUGH = "ModernBERT", "Phi-4", "DeepSeek V3", "Qwen 3.5", "Falcon", "Mistral 7B", "Mistral v3", "Gemma 4", "Gemma 3"
pytestmark = pytest.mark.parametrize(
    "name", ["Pythia", "Llama 2", *map(thorough, [*THOROUGH, "Phi-3"])], scope="module"
)

OUTPUTS = dict.fromkeys(["return_offsets_mapping", "return_special_tokens_mask", "return_token_type_ids"], True)


@functools.lru_cache(1)
def both(source):
    tok, theirs = Tokenizer.from_pretrained(source.pretrained, "cpu"), AutoTokenizer.from_pretrained(source.pretrained)
    if not tok.vocabulary.metaspace:  # we keep the file's splits, where a class would put its own
        theirs.backend_tokenizer.pre_tokenizer = source.load_backend().pre_tokenizer
    return tok, theirs


def test_texts_and_pairs(make_tokenizer, source):
    loaded, theirs = both(source)
    tok = make_tokenizer(loaded.vocabulary)
    tok.conventions = loaded.conventions
    dropped = set(tok.vocabulary.dropped_bytes)  # past one of these, Hugging Face's offsets slip
    texts = with_added_tokens(tok.vocabulary, 300)
    texts = ["".join(char for char in text if dropped.isdisjoint(char.encode())) for text in [*texts, "".join(texts)]]
    for arguments, split in ([texts], False), ([texts], True), ([texts[:200], texts[-200:]], False):
        options = {"verbose": False, "split_special_tokens": split, **OUTPUTS}
        result, expected = tok(*arguments, **options), theirs(*arguments, **options)
        assert result.keys() == expected.keys()
        for output, rows in expected.items():
            for our_row, their_row, *given in zip(result[output], rows, *arguments, strict=True):
                assert our_row == their_row, (output, split, ascii(given)[:300])


def test_decoding_and_names(source):
    """Hugging Face names a normalized token as it looks for it, such as "▁<s>", and then fails to skip it."""
    tok, theirs = both(source)
    added = theirs.added_tokens_decoder
    for row in rows_to_decode(tok, source):
        names = [added[id_].content if id_ in added else theirs.convert_ids_to_tokens(id_) for id_ in row]
        assert tok.convert_ids_to_tokens(row) == names
        assert tok.decode(row) == theirs.decode(row), row
        kept = [id_ for id_ in row if not (id_ in added and added[id_].special)]
        assert tok.decode(row, skip_special_tokens=True) == theirs.decode(kept), row
    assert len(tok) == len(theirs)
