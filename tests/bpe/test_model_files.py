"""SentencePiece's models, Mistral's `tekken.json` and Whisper's rank file, each against its own library."""

import json
import pickle
import random
import sys
from base64 import b64decode, b64encode

import copies
import pytest
import small_models
import tiktoken
from marks import thorough
from rank_files import as_rank_file

from kernelproof import Tokenizer, cli
from kernelproof.bpe.pretokenize import patterns

RANKS = {token: rank for rank, token in enumerate([*(bytes([b]) for b in range(256)), b"th", b"the", b" the", b"in"])}


def assert_as_sentencepiece(tok, file):
    expected = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_file=str(file))
    texts = small_models.texts(0, 300, ["<s>", "<unk>", "[INST]", "[REF]", "x", "[REFERENCE_DOC_1]"])
    texts += [f"a{' ' * size}the{' ' * size}" for size in range(40)]
    rows = expected.encode(texts)
    assert tok.encode_batch(texts) == tok(texts).input_ids == rows
    rng, ids = random.Random(0), list(range(len(expected)))
    ordinary = [id_ for id_ in ids[1:1200] if not expected.is_control(id_)]
    rows += [[1, *rng.choices(ordinary, k=4), 2] for _ in range(500)]
    assert tok.batch_decode(rows[1:], skip_special_tokens=True) == expected.decode(rows[1:])
    assert tok.convert_ids_to_tokens(ids) == expected.id_to_piece(ids)
    assert (tok.bos_token_id, tok.eos_token_id, tok.unk_token_id) == (1, 2, 0)


@pytest.mark.parametrize("add_dummy_prefix", [True, thorough(False)])
def test_a_sentencepiece_model(make_tokenizer, tmp_path, add_dummy_prefix):
    (file := tmp_path / "tokenizer.model").write_bytes(
        small_models.sentencepiece_model(add_dummy_prefix=add_dummy_prefix)
    )
    loaded = pickle.loads(pickle.dumps(Tokenizer.from_pretrained(file, "cpu")))
    tok = make_tokenizer(loaded.vocabulary)
    tok.conventions = loaded.conventions
    assert_as_sentencepiece(tok, file)
    assert Tokenizer.from_pretrained(tmp_path, "cpu", add_bos_token=True).encode("in") == [1, *tok.encode("in")]


@pytest.mark.thorough
@pytest.mark.parametrize("version", ["v1", "v3"])
def test_mistrals_sentencepiece_models(version):
    pytest.importorskip("sentencepiece")
    assert_as_sentencepiece(Tokenizer.from_pretrained(file := copies.mistral_file(f".{version}"), "cpu"), file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.trainer_spec, "model_type", 1), "model Unigram"),
        (lambda m: setattr(m.trainer_spec, "byte_fallback", False), "without byte_fallback"),
        (lambda m: setattr(m.trainer_spec, "treat_whitespace_as_suffix", True), "treat_whitespace_as_suffix"),
        (
            lambda m: m.normalizer_spec.MergeFrom(type(m.normalizer_spec)(name="nfkc", precompiled_charsmap=b"1")),
            "nfkc",
        ),
        (lambda m: setattr(m.normalizer_spec, "remove_extra_whitespaces", True), "remove_extra_whitespaces"),
        (lambda m: setattr(m.pieces[300], "type", 5), "unused pieces"),
        (lambda m: [setattr(piece, "score", 0) for piece in m.pieces], "one score for"),
    ],
)
def test_other_sentencepiece_models_are_refused_by_name(tmp_path, change, message):
    change(model := small_models.parsed(small_models.sentencepiece_model()))
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_pretrained(tmp_path / "tokenizer.model", "cpu")


def test_a_setting_cannot_rename_a_piece(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(small_models.sentencepiece_model())
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<image>": 3}))
    with pytest.raises(ValueError, match="'<image>' in the place of"):
        Tokenizer.from_pretrained(tmp_path, "cpu")


def test_what_is_no_sentencepiece_model(tmp_path, monkeypatch, capsys):
    whole, file = small_models.sentencepiece_model(), tmp_path / "tokenizer.model"
    for data in (b"", as_rank_file(RANKS), *(whole[:size] for size in range(1000, 1020))):
        file.write_bytes(data)
        with pytest.raises(ValueError, match=r"not a whole SentencePiece model.*from_rank_file"):
            Tokenizer.from_pretrained(tmp_path, "cpu")
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(ImportError, match=r"kernelproof\[sentencepiece\]"):
        Tokenizer.from_pretrained(tmp_path, "cpu")
    assert cli.main(["tokenize", __file__, "--out", str(tmp_path / "out"), "--tokenizer", str(tmp_path)]) == 2
    assert "kernelproof[sentencepiece]" in capsys.readouterr().err


def small_tekken(size):
    config = {"pattern": patterns.known()["tekken"].regex, "default_vocab_size": size, "default_num_special_tokens": 30}
    return {"config": config, "vocab": [{"rank": r, "token_bytes": b64encode(t).decode()} for t, r in RANKS.items()]}


@pytest.mark.parametrize("kind", ["small", thorough("real")])
def test_tekken(tmp_path, kind):
    """As mistral-common runs tiktoken."""
    data = (
        json.dumps(small_tekken(289)).encode() if kind == "small" else copies.mistral_file("240911.json").read_bytes()
    )
    (file := tmp_path / "tekken.json").write_bytes(data)
    config, vocab = map(json.loads(data).get, ["config", "vocab"])
    size, controls = config["default_vocab_size"], config["default_num_special_tokens"]
    ranks = {b64decode(token["token_bytes"]): token["rank"] for token in vocab[: size - controls]}
    expected = tiktoken.Encoding("tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={})
    texts = small_models.texts(0, 200, ["<s>", "[INST]", "123", "aB"])
    rows = [[controls + id_ for id_ in expected.encode(text)] for text in texts]
    alone, folder = (Tokenizer.from_pretrained(name, "cpu") for name in (file, tmp_path))
    assert config["pattern"] == patterns.known()["tekken"].regex
    assert (alone.encode_batch(texts), alone.decode_batch(rows), len(alone)) == (rows, texts, size)
    assert folder(texts).input_ids == [[1, *row] for row in rows]
    assert (folder.eot_token, folder.pad_token_id, folder.padding_side) == (2, 11, "left")
    assert alone.encode("[INST]<SPECIAL_29>", split_special_tokens=False) == [3, 29]


def test_tekken_with_its_control_tokens_listed_or_too_few_ranks(tmp_path):
    listed = [{"rank": rank, "token_str": token} for rank, token in enumerate(["<unk>", "<s>", "[THINK]"])]
    (file := tmp_path / "tekken.json").write_text(json.dumps(small_tekken(290) | {"special_tokens": listed}))
    assert Tokenizer.from_pretrained(file, "cpu").decode([2, 3, 289]) == "[THINK]<SPECIAL_3>in"
    file.write_text(json.dumps(small_tekken(291)))
    with pytest.raises(ValueError, match="260 different tokens, and its config needs 261"):
        Tokenizer.from_pretrained(file, "cpu")


def test_a_rank_file_with_an_empty_token(tmp_path):
    (file := tmp_path / "multilingual.tiktoken").write_bytes(as_rank_file(RANKS) + b"= 260\n")
    regex = patterns.known()["gpt2"].regex
    expected = tiktoken.Encoding("whisper", pat_str=regex, mergeable_ranks=RANKS | {b"": 260}, special_tokens={})
    for tok in (Tokenizer.from_rank_file(file, "gpt2", device="cpu"), Tokenizer.from_tiktoken(expected, "cpu")):
        assert (tok.encode("in the"), tok.n_vocab) == (expected.encode("in the"), expected.n_vocab)
        assert tok.decode([260, 259]) == expected.decode([260, 259])
        assert tok.decode_with_offsets([259, 260, 258]) == ("in the", [0, 2, 2])
        assert (tok.encode_single_token(b""), tok.token_byte_values()) == (260, expected.token_byte_values())
