import json

import pytest
import tiktoken
from samples import END, GPT2

from kernelproof import Tokenizer
from kernelproof.bpe import loading, tables
from kernelproof.bpe.unicode import Kind, kinds
from kernelproof.bpe.vocabulary import Merge, Vocabulary

BYTES = {bytes([byte]): byte for byte in range(256)}


@pytest.fixture
def description():
    """GPT-2's file, cut down to its first hundred merges."""
    whole = json.loads(loading.locate(GPT2).read_bytes())
    model = whole["model"]
    model["merges"] = model["merges"][:100]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 356}
    return whole


def test_the_hub_and_tiktoken_give_one_vocabulary(vocabulary, oracle):
    other = Tokenizer.from_tiktoken(oracle, device="cpu").vocabulary
    assert (other.ranks, other.special_tokens) == (vocabulary.ranks, {END: 50256})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_folders_and_files_as_editors_save_them(tmp_path, description, encoding):
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(description, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
    for name in (tmp_path, file, str(file)):
        assert Tokenizer.from_pretrained(name, device="cpu").encode(" the") == [262]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(normalizer={"type": "NFC"}), "normalizer NFC"),
        (lambda d: d.update(pre_tokenizer={"type": "Metaspace"}), "pre-tokenizer Metaspace"),
        (lambda d: d["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda d: d["model"].update(type="WordPiece"), "model WordPiece"),
        (lambda d: d["model"].update(dropout=0.1), "dropout"),
        (lambda d: d["added_tokens"][0].update(lstrip=True), "lstrip"),
        (lambda d: d["model"]["merges"].reverse(), "merge order"),
        (lambda d: d["model"]["vocab"].pop("!"), "byte 0x21"),
        (lambda d: d.pop("model"), "not a byte-level BPE"),
    ],
)
def test_other_tokenizers_are_refused_by_name(tmp_path, description, change, message):
    change(description)
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_pretrained(tmp_path, device="cpu")


def test_missing_and_broken_files(tmp_path):
    with pytest.raises(ValueError, match="holds no tokenizer"):
        Tokenizer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no file or folder"):
        Tokenizer.from_pretrained(tmp_path / "absent.json")
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ValueError, match="not JSON"):
        Tokenizer.from_pretrained(tmp_path)


def test_another_pattern_is_refused():
    with pytest.raises(ValueError, match="does not split as GPT-2"):
        Tokenizer.from_tiktoken(tiktoken.Encoding("words", pat_str=r"\w+|\W", mergeable_ranks=BYTES, special_tokens={}))


@pytest.mark.parametrize(
    ("tokens", "special_tokens", "message"),
    [
        ({b"abc": 256}, {}, "does not merge"),
        ({b"abc": 256, b"ab": 257}, {}, "does not merge"),
        ({b"ab": 0}, {}, "same id"),
        ({b"ab": 65_535}, {}, "65535"),
        ({}, {"<a>": 256, "<a>b": 257}, "overlap"),
        ({}, {"|x|": 256}, "overlap"),
        ({}, {"<" + "x" * 31 + ">": 256}, "32 bytes"),
    ],
)
def test_what_the_kernels_cannot_do_exactly_is_refused(tokens, special_tokens, message):
    with pytest.raises(ValueError, match=message):
        Vocabulary(BYTES | tokens, special_tokens)


def test_unicode_16_classes():
    assert [int((kinds() == kind).sum()) for kind in (Kind.LETTER, Kind.NUMBER, Kind.SPACE)] == [141_028, 1_911, 25]


def test_merge_levels(vocabulary):
    independent, competing, dependent = Merge(3, 4, 11), Merge(2, 5, 12), Merge(12, 6, 13)
    assert tables.merge_levels([Merge(1, 2, 10), independent, competing, dependent]) == [1, 1, 2, 3]
    assert max(tables.merge_levels(vocabulary.merges)) == 283
