"""A folder gives what AutoTokenizer gives, and a `tokenizer.json` alone what Hugging Face's library gives."""

import copy
import json
import pickle
import random
import shutil
import subprocess
import sys
from inspect import signature

import copies
import pytest
import rebuilt
import small_models
import tokenizers
from marks import thorough
from samples import GPT2
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from kernelproof import Tokenizer
from kernelproof.bpe.transformers import auto_tokenizer
from kernelproof.bpe.vocab import loading

END = "<|endoftext|>"
ROLES = [f"{role}_token_id" for role in ("bos", "eos", "pad", "unk", "cls", "sep", "mask")]
LLAMA, GEMMA = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "GemmaTokenizerFast"}
CODE = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}


def added(content, id_, **flags):
    plain = dict.fromkeys(["special", "normalized", "lstrip", "rstrip", "single_word"], False)
    return {"id": id_, "content": content, **plain, **flags}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """With Gemma's names, and its kinds of added token: those that merges make too."""
    (file := tmp_path_factory.mktemp("model") / "tokenizer.model").write_bytes(small_models.sentencepiece_model())
    description = rebuilt.from_sentencepiece(file, rebuilt.PREPEND)["tokenizer.json"]
    vocab = description["model"]["vocab"]
    for name in ("<bos>", "<eos>", "<pad>", "<mask>", "\n", "\n\n", "a b"):
        vocab[name] = len(vocab)
    description["model"]["merges"].append(["\n", "\n"])
    description["added_tokens"] += [added(name, vocab[name]) for name in ("▁▁", "\n", "\n\n", "<mask>")]
    description["added_tokens"].append(added("<end>", len(vocab), special=True, rstrip=True))
    return description


@pytest.fixture(scope="module")
def bytes_():
    description = json.loads(loading.locate(GPT2).read_bytes())
    model = description["model"]
    names = [*list(model["vocab"])[:456], END, "<|padding|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>"]
    model.update(type="BPE", merges=model["merges"][:200], vocab={name: id_ for id_, name in enumerate(names)})
    more = [added(name, len(names) + place) for place, name in enumerate(["naïve€", "中文", "Ġx y"])]
    return description | {"added_tokens": [added(END, 456, special=True), *more]}


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def awkward_ids(size, fallback):
    rng = random.Random(0)
    return [rng.choices([*range(size), *fallback[0x80:] * 2, *range(8)], k=rng.randrange(1, 7)) for _ in range(300)]


def assert_same(folder, kind=AutoTokenizer, **keywords):
    tok, expected = Tokenizer.from_pretrained(folder, "cpu", **keywords), kind.from_pretrained(folder, **keywords)
    texts = small_models.texts(0, 150, [*list(expected.added_tokens_encoder)[:40], "<s>", "[INST]", "<bos>", "'s 123"])
    for arguments in ([texts], [texts[1:9], texts[9:17]]):
        assert tok(*arguments, return_token_type_ids=True) == dict(expected(*arguments, return_token_type_ids=True))
    assert tok(texts, split_special_tokens=True) == dict(expected(texts, split_special_tokens=True))
    for name in (*ROLES, "padding_side"):
        assert getattr(tok, name) == getattr(expected, name), name
    rows = expected(texts).input_ids + awkward_ids(min(len(expected), 1000), [*tok.vocabulary.byte_fallback.values()])
    for skips in (False, True):
        assert tok.batch_decode(rows, skips) == expected.batch_decode(rows, skip_special_tokens=skips)
    ids = sorted(expected.get_vocab().values())
    names = expected.convert_ids_to_tokens(ids)
    assert (tok.convert_ids_to_tokens(ids), tok.convert_tokens_to_ids(names)) == (names, ids)
    return tok


def test_an_added_token_decodes_to_its_own_text(tmp_path):
    """Hugging Face reads it in the byte-level alphabet if it can, which loses the ï."""
    theirs = AutoTokenizer.from_pretrained(GPT2)
    theirs.add_tokens(["naïve", "aspirin", "nitrate"])
    theirs.save_pretrained(tmp_path)
    tok, text = Tokenizer.from_pretrained(tmp_path, "cpu"), "a naïve aspirinitrate nitrate"
    assert tok.encode(text) == theirs.encode(text)
    assert tok.decode(tok.encode(text)) == text


def metaspace(**settings):
    step = {"type": "Metaspace", "replacement": "▁", **settings}
    return {"normalizer": None, "pre_tokenizer": step, "decoder": step}


@pytest.mark.parametrize(
    "pipeline",
    [
        rebuilt.PREPEND,
        rebuilt.REPLACE,
        {"normalizer": None} | rebuilt.METASPACE,
        metaspace(prepend_scheme="always", split=False),
        metaspace(prepend_scheme="never", split=True),
        metaspace(add_prefix_space=True),
        metaspace(prepend_scheme="first") | {"normalizer": rebuilt.REPLACE["normalizer"]},
    ],
)
@pytest.mark.parametrize("normalized", [False, True])
def test_a_file_alone_is_followed_to_the_letter(tmp_path, pieces, pipeline, normalized):
    tokens = [token | {"normalized": normalized and token["special"]} for token in pieces["added_tokens"]]
    file = write(tmp_path, tokenizer=pieces | pipeline | {"added_tokens": tokens}) / "tokenizer.json"
    tok, expected = Tokenizer.from_pretrained(file, "cpu"), tokenizers.Tokenizer.from_file(str(file))
    texts = small_models.texts(1, 200, ["<s>", "<end>", "[REF]", "a b"])
    rows = [row.ids for row in expected.encode_batch(texts)]
    assert tok.encode_batch(texts) == rows
    backend = Tokenizer(loading.from_backend(expected.to_str()), "cpu")
    assert backend(texts).input_ids == [row[1:] for row in rows]
    rows += awkward_ids(len(tok), [*tok.vocabulary.byte_fallback.values()])
    for each in (tok, pickle.loads(pickle.dumps(tok))):
        assert each.decode_batch(rows) == expected.decode_batch(rows, skip_special_tokens=False)
    assert pickle.loads(pickle.dumps(tok)).encode_batch(texts) == rows[: len(texts)]


@pytest.mark.parametrize(
    ("config", "model_type", "keywords"),
    [
        (LLAMA, "llama", {}),
        (LLAMA | {"legacy": True, "add_bos_token": False}, "llama", {}),
        (LLAMA | {"add_prefix_space": False}, None, {}),
        (LLAMA | {"legacy": True}, "llama", {"legacy": False, "add_eos_token": True}),
        (LLAMA, "llama", {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": False}),
        (LLAMA | {"added_tokens_decoder": {"1": {"content": "<s>", "special": True, "lstrip": True}}}, "llama", {}),
        (LLAMA | {"eos_token": "</s>", "pad_token": "<mask>"}, "mistral", {}),
        (LLAMA | {"add_prefix_space": False}, "phi3", {}),
        (LLAMA | CODE, "phi3", {}),
        (CODE | {"tokenizer_class": "MiniCPMTokenizer"}, "minicpm3", {}),
        (GEMMA | {"extra_special_tokens": {"image_token": "[REF]"}}, "gemma3", {}),
        ({"additional_special_tokens": ["[REF]", "▁the"]}, "gemma2", {}),
        ({"bos_token": "<s>"}, "llama", {}),
    ],
    ids=str,
)
def test_sentencepiece_style_folders(tmp_path, pieces, config, model_type, keywords):
    write(tmp_path, tokenizer=pieces, tokenizer_config=config)
    assert_same(write(tmp_path, **{"config": {"model_type": model_type}} if model_type else {}), **keywords)


@pytest.mark.parametrize(
    ("config", "model_type"),
    [(LLAMA, "llama"), (LLAMA | {"add_bos_token": True, "additional_special_tokens": []}, "llama"), (LLAMA, "mistral")],
    ids=str,
)
def test_a_folder_with_only_sentencepieces_model(tmp_path, config, model_type):
    (tmp_path / "tokenizer.model").write_bytes(small_models.sentencepiece_model())
    assert_same(write(tmp_path, tokenizer_config=config, config={"model_type": model_type}))


@pytest.mark.parametrize(
    ("kind", "in_file", "config", "model_type", "keywords"),
    [
        ("GPT2Tokenizer", False, {"add_prefix_space": True}, "gpt2", {}),
        ("GPT2Tokenizer", True, {}, "gpt2", {"add_bos_token": True}),
        ("GPT2Tokenizer", False, {"add_prefix_space": True, "eos_token": END}, "olmo2", {}),
        (None, False, {}, "roberta", {"add_prefix_space": True}),
        ("GPTNeoXTokenizer", False, {}, "gpt_neox", {"add_eos_token": True}),
        ("GPTNeoXTokenizer", False, {}, "stablelm", {}),
        ("PreTrainedTokenizerFast", True, {"add_prefix_space": False}, "modernbert", {}),
        ("LlamaTokenizerFast", False, {"legacy": True, "add_bos_token": True, "bos_token": END}, "deepseek_v3", {}),
        ("LlamaTokenizerFast", False, {"fix_mistral_regex": True}, "mistral3", {}),
    ],
    ids=str,
)
def test_byte_level_folders(tmp_path, bytes_, kind, in_file, config, model_type, keywords):
    description = bytes_ | {"pre_tokenizer": bytes_["pre_tokenizer"] | {"add_prefix_space": in_file}}
    config = config | ({"tokenizer_class": kind} if kind else {})
    write(tmp_path, tokenizer=description, tokenizer_config=config, config={"model_type": model_type})
    assert_same(tmp_path, **keywords)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "is_fixed"),
    [
        ({"model_type": "mistral3", "transformers_version": "4.50.0"}, True),
        ({"model_type": "mistral3", "transformers_version": "5.1.0"}, False),
        ({"model_type": "olmo2", "transformers_version": "4.50.0"}, False),
    ],
)
def test_fix_mistral_regex(tmp_path, model, is_fixed):
    shutil.copy(copies.path_of("OLMo 2") / "tokenizer.json", tmp_path)
    write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"}, config=model)
    assert len(assert_same(tmp_path, fix_mistral_regex=True).encode("123")) == (3 if is_fixed else 1)


@pytest.mark.parametrize(
    "name", [*map(thorough, ["EleutherAI/pythia-70m", "answerdotai/ModernBERT-base", "openai/whisper-tiny"])]
)
def test_models_on_the_hub(name):
    tok, expected = Tokenizer.from_pretrained(name, "cpu"), AutoTokenizer.from_pretrained(name)
    texts = small_models.texts(2, 200, list(expected.added_tokens_encoder)[:40])
    assert tok(texts) == dict(expected(texts))
    assert [getattr(tok, role) for role in ROLES] == [getattr(expected, role) for role in ROLES]
    rows = expected(texts).input_ids
    assert tok.batch_decode(rows) == expected.batch_decode(rows)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "config", "model_type"),
    [("DeepSeek V3", {"tokenizer_class": "LlamaTokenizerFast"}, "deepseek_v3"), ("Gemma 3", GEMMA, "gemma3")],
)
def test_real_vocabularies_with_their_publishers_classes(tmp_path, name, config, model_type):
    shutil.copy(copies.path_of(name) / "tokenizer.json", tmp_path)
    own = json.loads((copies.path_of(name) / "tokenizer_config.json").read_bytes())
    assert_same(write(tmp_path, tokenizer_config=own | config, config={"model_type": model_type}))


def test_the_class_of_each_model_type():
    for model_type, kind in auto_tokenizer.CLASS_OF_MODEL.items():
        assert TOKENIZER_MAPPING_NAMES[model_type].replace("MistralCommonBackend", "TokenizersBackend") == kind


def test_an_added_token_that_ignore_merges_finds(tmp_path, bytes_):
    model = bytes_["model"] | {"ignore_merges": True, "vocab": bytes_["model"]["vocab"] | {"Hello": 463}}
    description = bytes_ | {"model": model, "added_tokens": [added("Hello", 463, special=True)]}
    write(tmp_path, tokenizer=description, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})
    assert assert_same(tmp_path).encode("Hello", split_special_tokens=True) == [463]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["model"].update(byte_fallback=False), "without byte_fallback"),
        (lambda d: d["model"].update(ignore_merges=True), "ignore_merges"),
        (lambda d: d["model"]["vocab"].pop("<0x80>"), "no token for the byte 0x80"),
        (lambda d: d["model"]["vocab"].pop("▁"), "without the token ▁"),
        (lambda d: d["model"]["merges"].append(["<0x41>", "n"]), "merges of <0x..> tokens"),
        (lambda d: d.update(normalizer={"type": "Precompiled"}), "normalizer Precompiled"),
        (lambda d: d.update(normalizer=None), "neither ByteLevel nor Metaspace"),
        (lambda d: d.update(pre_tokenizer=rebuilt.digits(True)), "pre-tokenizer Digits"),
        (lambda d: d.update(pre_tokenizer=rebuilt.METASPACE["pre_tokenizer"]), "Prepend with Metaspace"),
        (lambda d: d.update(metaspace(replacement="_")), "Metaspace without ▁"),
        (lambda d: d.update(metaspace(prepend_scheme="last")), "prepend_scheme 'last'"),
        (lambda d: d["decoder"]["decoders"][-1].update(stop=1), "decoder Strip"),
        (lambda d: d.update(decoder=rebuilt.byte_level(True)), "decoder ByteLevel"),
    ],
)
def test_other_pipelines_are_refused_by_name(tmp_path, pieces, change, message):
    change(description := copy.deepcopy(pieces))
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_pretrained(write(tmp_path, tokenizer=description), "cpu")


@pytest.mark.parametrize("name", ["tekken-converted.json", "bpe.model"])
def test_a_tokenizer_json_under_another_formats_name(tmp_path, bytes_, name):
    (file := tmp_path / name).write_text(json.dumps(bytes_))
    expected = tokenizers.Tokenizer.from_file(str(file))
    assert Tokenizer.from_pretrained(file, "cpu").encode("in the end") == expected.encode("in the end").ids


def test_a_class_with_rules_of_its_own_is_refused(tmp_path, pieces):
    write(tmp_path, tokenizer=pieces, tokenizer_config={"tokenizer_class": "CodeLlamaTokenizer"})
    with pytest.raises(ValueError, match="class CodeLlamaTokenizer"):
        Tokenizer.from_pretrained(tmp_path, "cpu")


def test_roles_by_id_and_broken_bytes(tmp_path, pieces):
    tok = Tokenizer.from_pretrained(write(tmp_path, tokenizer=pieces, tokenizer_config=LLAMA), "cpu")
    for name in ("▁the", "▁▁", "<0x0A>", "<0x80>"):
        tok.pad_token_id = id_ = pieces["model"]["vocab"][name]
        assert (tok.pad_token, tok.pad_token_id) == (name, id_)
    assert tok.decode([id_], errors="ignore") == ""
    with pytest.raises(UnicodeDecodeError):
        tok.decode([id_], errors="strict")


def test_what_only_transformers_has_points_to_accelerate(tmp_path, pieces):
    write(tmp_path, tokenizer=pieces, tokenizer_config=LLAMA)
    tok, theirs = Tokenizer.from_pretrained(tmp_path, "cpu"), AutoTokenizer.from_pretrained(tmp_path)
    names = {name for name in dir(theirs) if name[0] != "_" and not hasattr(tok, name)}
    assert {"pad", "save_pretrained", "apply_chat_template"} < names
    for name in names - {"legacy", "use_default_system_prompt"}:
        with pytest.raises(AttributeError, match=rf"'{name}'.*kernelproof\.accelerate"):
            getattr(tok, name)
    with pytest.raises(AttributeError, match=r"kernelproof\.accelerate"):
        tok.chat_template = ""
    with pytest.raises(AttributeError, match=r"^'Tokenizer' object has no attribute 'encod'$"):
        tok.encod("a")
    for name in signature(theirs.__call__).parameters.keys() - signature(tok.__call__).parameters.keys() - {"kwargs"}:
        for call in (tok, tok.encode):
            with pytest.raises(TypeError, match=rf"'{name}'.*kernelproof\.accelerate"):
                call("a", **{name: 1})
    with pytest.raises(TypeError, match="unexpected keyword argument 'pading'"):
        tok("a", pading=False)
    assert tok("a", stride=0, is_split_into_words=False) == tok("a")


@pytest.mark.thorough
def test_transformers_is_not_imported(tmp_path, pieces):
    script = """import copy, sys, kernelproof
assert not hasattr(copy.deepcopy(kernelproof.Tokenizer.from_pretrained(sys.argv[1], "cpu")), "pad")
assert not {"transformers", "tokenizers", "sentencepiece"} & sys.modules.keys()"""
    assert subprocess.run([sys.executable, "-c", script, write(tmp_path, tokenizer=pieces)]).returncode == 0
