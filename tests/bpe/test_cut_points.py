import functools

import pytest
from marks import thorough
from samples import MANUAL

from kernelproof import Tokenizer
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.pretokenize.cut_points import Cuts
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok import stress, vocabularies

QUICK = "r50k_base", "cl100k_base", "o200k_harmony", "Qwen", "RoBERTa", "SmolLM2", "Falcon", "Llama 2"
NAMES = [name if name in QUICK else thorough(name) for name in vocabularies.ALL]


@pytest.mark.parametrize("name", NAMES)
def test_a_cut_never_changes_the_ids(source):
    vocabulary = source.load("cpu").vocabulary
    cuts = Cuts(vocabulary)
    added = [token.content for token in vocabulary.added]
    texts = stress.random_strings(1, 2500, [*added[:2], added[-1], " " + added[-1]])
    if source.library == "tiktoken":
        ids = lambda text: source.encoding.encode(text, allowed_special="all")  # noqa: E731
    else:
        backend = source.load_backend()
        backend.encode_special_tokens = False
        ids = lambda text: backend.encode(text, add_special_tokens=False).ids  # noqa: E731
    tried, encoder = 0, CpuEncoder(vocabulary)

    def rest(text):  # no library can leave out the prefix
        if vocabulary.prefix == "never":
            return ids(text)
        return encoder.encode(text, vocabulary.special_tokens, (), continues=True).tolist()

    for text in texts:
        whole = ids(text)
        for place in cuts.places(text)[:8]:
            assert ids(text[:place]) + rest(text[place:]) == whole, ascii((text[:place], text[place:]))
            tried += 1
    assert tried > 1000
    assert cuts.last("水火，水火".encode()) and cuts.last(b"ACGT\nACGT") and cuts.last(b"12,345,678")


def test_the_last_cut_is_found_from_any_window_of_bytes(vocabulary):
    cuts = Cuts(vocabulary)
    assert cuts.last(b"one two three") == 7
    assert cuts.last(b"") == cuts.last(b"a" * 5000) == cuts.last(b"a\xff b") == 0
    for run in range(235, 275):  # across the edge of the first window
        assert cuts.last("\U00010400🙂🙂".encode() + b"!" * run) == 4
    assert cuts.last("水 水 水".encode()[1:-1]) == 0  # the characters at both ends are not whole
    assert len(MANUAL.encode()) - cuts.last(MANUAL.encode()) < 30


@pytest.mark.parametrize(
    ("token", "text"),
    [(AddedToken("1é", 256, normalized=True), "x 1e\u0301x y z"), (AddedToken("<m>", 256, lstrip=True), "x\n<m> y z")],
)
def test_no_cut_breaks_up_what_an_added_token_takes(token, text):
    ranks = {bytes([byte]): byte for byte in range(256)}
    vocabulary = Vocabulary(ranks, {}, pattern="llama3", added=[token], nfc=token.normalized)
    ids = functools.partial(Tokenizer(vocabulary, "cpu").encode, allowed_special="all")
    places = Cuts(vocabulary).places(text)
    assert 256 in ids(text) and len(places)
    assert all(ids(text[:place]) + ids(text[place:]) == ids(text) for place in places)
