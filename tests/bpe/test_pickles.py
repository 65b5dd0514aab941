"""Pickles from other releases. Commit 7891c6b wrote those in `released/`."""

import pickle
from pathlib import Path

import pytest

from kernelproof import Tokenizer
from kernelproof.bpe.vocab import pickles
from kernelproof.bpe.vocabulary import Vocabulary

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("origin", ["folder", "rank file with NFC", "vocabulary"])
def test_a_first_format_pickle_gives_what_it_gave(origin):
    """The folder has RoBERTa's template, trimmed offsets, a dropped byte, lstrip and an ordinary added token."""
    tok, arguments, expected = pickle.loads((RELEASED / "features.pickle").read_bytes())[origin]
    assert tok(**arguments) == expected


def test_pickled_shards_open():
    class Relocating(pickle.Unpickler):
        """The pickle holds the absolute path that the folder had."""

        def find_class(self, module, name):
            if name == "PosixPath":
                return lambda *parts: RELEASED / Path(*parts).name
            return super().find_class(module, name)

    with (RELEASED / "shards.pickle").open("rb") as file:
        assert [ids.tolist() for ids in Relocating(file).load()] == [[31373, 995], [], [17250]]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("template", [257, 256, 257, 257]),
        ("listed merges", [256, 257]),
        ("whole pieces from the hub", [256, 257]),
        ("whole pieces from a file", [256, 257]),
        ("encoding", None),
        ("rank file", None),
    ],
)
def test_a_first_format_pickle_follows_the_library_that_it_came_from(origin, expected):
    """Each has the tokens "ab" and "<end>", and settings that its user made."""
    first = pickle.loads((RELEASED / "tokenizers.pickle").read_bytes())[origin]
    for tok in (first, pickle.loads(pickle.dumps(first))):
        assert (tok.pad_token_id, tok.padding_side, tok.model_max_length) == (257, "left", 9)
        assert tok.encode_ordinary("ab") == [256]
        if expected:
            assert tok.encode("ab<end>") == expected
        else:
            with pytest.raises(ValueError, match="disallowed special token"):
                tok.encode("ab<end>")


def test_a_first_format_pickle_opens_alike_in_every_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in Path("tiny/tokenizer.json"), Path("org/model"):  # the names of an encoding, and of a model on the hub
        file.parent.mkdir()
        file.touch()
    loaded = pickle.loads((RELEASED / "tokenizers.pickle").read_bytes())
    assert loaded["whole pieces from the hub"].encode("ab<end>") == [256, 257]
    with pytest.raises(ValueError, match="disallowed special token"):
        loaded["encoding"].encode("ab<end>")


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "FORMAT", pickles.FORMAT + 1)
        data = pickle.dumps(Tokenizer(Vocabulary({bytes([byte]): byte for byte in range(256)}, {}), "cpu"))
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(data)
