import json
import random

import numpy as np
import pytest
import tiktoken
import tokenizers
from rank_files import as_rank_file
from samples import END, GPT2

from kernelproof import Tokenizer
from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.pretokenize.unicode import Kind, kinds
from kernelproof.bpe.vocab import loading
from kernelproof.bpe.vocab.merge_schedule import schedule_levels
from kernelproof.bpe.vocab.merges import Merge, derive
from kernelproof.bpe.vocabulary import Vocabulary

BYTES = {bytes([byte]): byte for byte in range(256)}
DIGITS = {"type": "Digits", "individual_digits": True}


def after(step, **settings):
    return {"type": "Sequence", "pretokenizers": [step, {"type": "ByteLevel", **settings}]}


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
        (lambda d: d.update(normalizer={"type": "NFKC"}), "normalizer NFKC"),
        (lambda d: d.update(pre_tokenizer={"type": "Metaspace"}), "pre-tokenizer Metaspace"),
        (lambda d: d.update(pre_tokenizer=after(DIGITS, add_prefix_space=True)), "add_prefix_space after a split"),
        (lambda d: d["model"].update(type="WordPiece"), "model WordPiece"),
        (lambda d: d["model"].update(dropout=0.1), "dropout"),
        (lambda d: d.update(decoder={"type": "WordPiece"}), "decoder WordPiece"),
        (lambda d: d["added_tokens"][0].update(content=" ", rstrip=True), "white space that strips"),
        (lambda d: d["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda d: d.update(model={"type": "Unigram", "vocab": []}), "model Unigram"),
        (lambda d: d.update(post_processor={"type": "Other"}), "post-processor Other"),
        (lambda d: d.update(post_processor={"type": "RobertaProcessing", "cls": ["", 9**9], "sep": ["", 0]}), "id 387"),
        (lambda d: d.update(post_processor={"type": "TemplateProcessing", "single": [], "pair": []}), "text once"),
        (lambda d: d.update(pre_tokenizer=after({"type": "UnicodeScripts"})), "pre-tokenizer UnicodeScripts"),
        (lambda d: d["model"]["merges"].append("q q"), "needs b'qq', which is not a token"),
        (lambda d: d["model"]["merges"].append("q"), "not two tokens"),
        (lambda d: d["model"]["vocab"].update({"!": 1}), "same id"),
        (lambda d: d["model"]["vocab"].update({"!": "0"}), "the id '0'"),
        (lambda d: d["model"]["merges"].append(["▁", "the"]), "byte-level alphabet"),
        (lambda d: d["model"].update(unk_token="a") or d["model"]["vocab"].pop("!"), "unk_token"),
        (lambda d: d.pop("model"), "not a BPE"),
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


def test_a_broken_link_is_not_a_missing_file(tmp_path, description):
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "tokenizer_config.json").symlink_to("../../blobs/gone")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is a broken link"):
        Tokenizer.from_pretrained(tmp_path, device="cpu")


def test_the_hubs_options(tmp_path):
    assert Tokenizer.from_pretrained(GPT2, "cpu", revision="main", local_files_only=True).encode("hello") == [31373]
    with pytest.raises(ValueError, match="the hub gave no tokenizer"):
        Tokenizer.from_pretrained(GPT2, "cpu", cache_dir=tmp_path, local_files_only=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pad_token": "[PAD]"}, "PAD.* has no id"),
        ({"image_token": "<image>"}, "<image>.* has no id"),
        ({"additional_special_tokens": "<x>"}, "additional_special_tokens must be a list"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, "fast_tokenizer_files"),
        ({"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}, "clean_up_tokenization"),
        ({"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}, "auto_map"),
        ([], "JSON object"),
    ],
)
def test_settings_that_cannot_be_followed(tmp_path, description, config, message):
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_pretrained(tmp_path, device="cpu")
    assert Tokenizer.from_pretrained(tmp_path / "tokenizer.json", device="cpu").encode(" the") == [262]


def test_the_hubs_wordpiece_is_refused_by_name():
    with pytest.raises(ValueError, match="model WordPiece"):
        Tokenizer.from_pretrained("google-bert/bert-base-uncased", device="cpu")


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_rank_files_as_editors_save_them(tmp_path, encoding):
    lines = as_rank_file(BYTES | {"é".encode(): 256, b"12": 257}).decode()
    (tmp_path / "ranks").write_text(lines + "\n \n", encoding=encoding, newline="\r\n")
    regex = patterns.known()["qwen"].regex
    tok = Tokenizer.from_rank_file(tmp_path / "ranks", regex, {"<s>": 300}, nfc=True, device="cpu")
    assert tok.encode("e\u030112<s>", allowed_special="all") == [256, 49, 50, 300]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has 0 tokens"),
        (b"YQ== 0\nYg==\n", "line 2 is not a token in base64"),
        (b"\x89PNG\xff 1", "line 1 is not a token in base64"),
        (b"YQ== 0\nYQ== 1\n", "line 2 .* a second rank"),
        (b"YQ== 0\n", "no token for the byte 0x00"),
    ],
)
def test_corrupt_rank_files(tmp_path, data, message):
    (tmp_path / "ranks").write_bytes(data)
    with pytest.raises(ValueError, match=f"ranks: .*{message}"):
        Tokenizer.from_rank_file(tmp_path / "ranks", "gpt2", device="cpu")


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_merges_in_any_order(make_tokenizer, tmp_path, description, seed, ignore_merges):
    """Ids and merges are shuffled apart, so some merges come before their parts', and some tokens never form."""
    rng, tokens, merges = random.Random(seed), list("abc"), []
    while len(merges) < 50:
        pair = rng.choices(tokens[: rng.choice([4, 10, 50])], k=2)
        if len(token := "".join(pair)) < 9 and pair not in merges:
            merges.append(pair)
            tokens += [token] * (token not in tokens)
    vocab = {token: 70_000 * (seed % 2) + id_ for id_, token in enumerate(rng.sample(tokens, len(tokens)))}
    description["added_tokens"] = []
    description["model"].update(vocab=vocab, merges=rng.sample(merges, len(merges)), ignore_merges=ignore_merges)
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(description))
    texts = [*tokens, *("".join(rng.choices("aaabbcx", k=size)) for size in [*range(100), 1000, 10_000])]
    expected = [row.ids for row in tokenizers.Tokenizer.from_file(str(file)).encode_batch(texts)]
    assert make_tokenizer(loading.from_pretrained(file)).encode_batch(texts) == expected


@pytest.mark.parametrize("seed", range(20))
def test_long_and_short_tokens_have_the_merge_that_tiktoken_makes(seed):
    rng, tokens = random.Random(seed), [b"a", b"b"]
    while len(tokens) < 60:
        token = b"".join(rng.choices(tokens[-rng.choice([3, 60]) :], k=2))
        tokens += [token] * (token not in tokens and len(token) < 100)
    ranks = {token: rank for rank, token in enumerate(rng.sample(tokens, 60) if seed % 2 else tokens)}
    expected = []
    for token, rank in ranks.items():
        shorter = {other: id_ for other, id_ in ranks.items() if len(other) < max(len(token), 2)}
        parts = tiktoken.Encoding("", pat_str=".+", mergeable_ranks=shorter, special_tokens={}).encode(token.decode())
        expected += [[*parts, rank]] * (len(parts) == 2)
    assert expected and derive(ranks, None).tolist() == expected


@pytest.mark.parametrize("name", ["llama3", "qwen", "o200k"])
def test_a_files_pattern_keeps_its_name(description, name):
    """The name is part of the digest, with which an unfinished corpus is resumed."""
    split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": patterns.known()[name].regex}}
    description["pre_tokenizer"] = after(split, use_regex=False)
    assert loading.from_backend(json.dumps(description)).pattern == name


def test_a_pattern_that_skips_text_is_refused():
    with pytest.raises(ValueError, match=r"pattern .* is not supported: it can skip"):
        Tokenizer.from_tiktoken(tiktoken.Encoding("words", pat_str=r"\w+", mergeable_ranks=BYTES, special_tokens={}))


@pytest.mark.parametrize(
    ("tokens", "special_tokens", "message"),
    [
        ({b"abc" * 11: 256}, {}, "does not merge"),
        ({b"ab": 0}, {}, "same id"),
        ({b"ab": 1 << 22}, {}, "4194304"),
        ({}, {"<a>": 256, "<a>b": 257}, "overlap"),
        ({}, {"|x|": 256}, "overlap"),
        ({}, {"<" + "x" * 255 + ">": 256}, "256 bytes"),
    ],
)
def test_what_the_kernels_cannot_do_exactly_is_refused(tokens, special_tokens, message):
    with pytest.raises(ValueError, match=message):
        Vocabulary(BYTES | tokens, special_tokens)


def test_unicode_16_classes():
    assert [int((kinds() == kind).sum()) for kind in (Kind.LETTER, Kind.NUMBER, Kind.SPACE)] == [141_028, 1_911, 25]


def test_merge_levels(vocabulary):
    independent, competing, dependent = Merge(3, 4, 11), Merge(2, 5, 12), Merge(12, 6, 13)
    assert schedule_levels(np.array([Merge(1, 2, 10), independent, competing, dependent])) == [1, 1, 2, 3]
    assert max(schedule_levels(vocabulary.arrays["merges"])) == 283
