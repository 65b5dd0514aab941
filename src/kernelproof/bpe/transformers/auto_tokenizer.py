"""What transformers' AutoTokenizer makes of a folder: it picks a class, which rebuilds parts of `tokenizer.json`.

One thing is not followed: a byte-level file keeps its own normalizer and splits. The classes put fixed ones in their
place, which are not always those that the model was trained with.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kernelproof._utils.validation import check_flag
from kernelproof.bpe import conventions
from kernelproof.bpe.conventions import CALL_SETTINGS, ROLES, Conventions, Part, checked
from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.pretokenize.preparation import METASPACE
from kernelproof.bpe.vocab import decoders
from kernelproof.bpe.vocab.tokenizer_json import REPLACE_SPACES, Json, is_byte_level, refuse_if, steps
from kernelproof.bpe.vocabulary import Vocabulary

OPTIONS = ("add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "fix_mistral_regex")  # only for loading
PLAIN = "TokenizersBackend"  # adds nothing to the files


class _Class(NamedTuple):
    roles: dict[str, str]
    model_types: str = ""
    padding_side: str = "right"


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_GPT2, _QWEN = _roles(bos=_END, eos=_END, unk=_END), _roles(eos=_END, unk=_END, pad=_END)
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>")
CLASSES = {
    PLAIN: _Class(
        {},
        """arctic aria chameleon chatlm deepseek_ocr deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
        deepseek_vl deepseek_vl_hybrid deepseek_vl_v2 ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe
        glm4_moe_lite glm4v glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat
        hyperclovax hyperclovax_vlm internlm2 jamba janus kimi_k25 kimi_linear llava llava_next mimo_v2_flash minicpm3
        minicpmv minicpmv4_6 minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert molmo molmo2 nemotron
        olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl persimmon phi3 phi3_v phimoe pixtral smolvlm stablelm
        step3_vl step3p5 vipllava vision-encoder-decoder voxtral voxtral_realtime""",
    ),
    "CohereTokenizer": _Class(
        _roles(bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", pad="<PAD>")
        | _roles(cls="<CLS>", sep="<SEP>", mask="<MASK_TOKEN>"),
        "aya_vision cohere cohere2",
        "left",
    ),
    "GemmaTokenizer": _Class(
        _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"),
        "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2 t5gemma",
        "left",
    ),
    "GPT2Tokenizer": _Class(_GPT2, "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2"),
    "GPTNeoXTokenizer": _Class(
        _GPT2 | _roles(pad="<|padding|>"), "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv"
    ),
    "LlamaTokenizer": _Class(_LLAMA, "idefics idefics2", "left"),
    "Qwen2Tokenizer": _Class(_QWEN, "qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl"),
    "Qwen3_5Tokenizer": _Class(_QWEN, "qwen3_5 qwen3_5_moe qwen3_5_text"),
    "RobertaTokenizer": _Class(
        _LLAMA | _roles(cls="<s>", sep="</s>", pad="<pad>", mask="<mask>"), "bart data2vec-text longformer roberta"
    ),
    "WhisperTokenizer": _Class(_GPT2, "whisper"),
}
CLASS_OF_MODEL = {model: kind for kind, each in CLASSES.items() for model in each.model_types.split()}
_ALIASES = {"PreTrainedTokenizer": PLAIN, "BloomTokenizer": PLAIN, "BartTokenizer": "RobertaTokenizer"}
_SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer")
_MISTRAL_TYPES = (None, "mistral", "mistral3", "voxtral", "ministral", "pixtral")
_REFUSED = ("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", "fast_tokenizer_files")


class Loaded:
    """`outline` is `tokenizer.json` with `vocab_size` in place of its tokens and merges.

    `config` is `tokenizer_config.json` under the caller's keywords. `model_config` reads `config.json`.
    """

    def __init__(self, outline: Json, config: Json, model_config: Callable[[], Json]) -> None:
        for name in _REFUSED:
            refuse_if(config.get(name), name)
        self._outline, self._model_config = outline, model_config
        self._config = _defaults(outline) | dict(config)
        self._kind = self._class_name()

    def _class_name(self) -> str | None:
        """None if no file says. `config.json` is read only where it can change ids, since a cache may lack it."""
        config, byte_level = self._config, is_byte_level(self._outline)
        kind = _canonical(config.get("tokenizer_class"))
        has_code = isinstance(code := config.get("auto_map") or {}, list) or "AutoTokenizer" in code
        prefixes = any(each.get("add_prefix_space") for each in (config, *steps(self._outline.get("pre_tokenizer"))))
        if has_code and kind not in CLASSES:
            if CLASS_OF_MODEL.get(self._model_config().get("model_type", "")) != PLAIN:
                raise ValueError(
                    "its auto_map names a tokenizer of the model's own, whose code is not run here: "
                    "name its tokenizer.json to load that file alone"
                )
            kind = PLAIN
        elif not has_code and kind != PLAIN and (prefixes or not byte_level or kind == "GPTNeoXTokenizer"):
            usual = CLASS_OF_MODEL.get((model := self._model_config()).get("model_type", ""))
            kind = PLAIN if usual == PLAIN else kind or _canonical(model.get("tokenizer_class")) or usual
            kind = kind or (PLAIN if model and not byte_level else None)
        if byte_level:
            return PLAIN if kind in _SENTENCEPIECE_CLASSES else kind
        if kind not in (None, PLAIN, *_SENTENCEPIECE_CLASSES):
            raise ValueError(
                f"it uses the class {kind}, which is not supported: name its vocabulary's file to load that alone"
            )
        return kind

    def changes(self) -> dict[str, Any]:
        """The parts of the file that are replaced. `with_changes` applies them."""
        changes: dict[str, Any] = {"added_tokens": self._added_tokens()}
        config, splits = self._config, steps(self._outline.get("pre_tokenizer"))
        if self._kind in _SENTENCEPIECE_CLASSES:
            prefixes = self._kind == "LlamaTokenizer" and config.get("add_prefix_space") in (None, True)
            changes |= {"normalizer": None, "pre_tokenizer": None, "decoder": decoders.usual(strips=prefixes)}
            changes["model"] = {"byte_fallback": True, "ignore_merges": False}
            if self._kind == "GemmaTokenizer":
                return changes | {"normalizer": REPLACE_SPACES}
            scheme = "never" if not prefixes else "always" if config.get("legacy") else "first"
            step = {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme, "split": False}
            return changes | {"pre_tokenizer": step}
        if self._kind in CLASSES.keys() - {PLAIN} or (self._kind not in (None, PLAIN) and "add_prefix_space" in config):
            setting = {"add_prefix_space": bool(config.get("add_prefix_space"))}
            splits = [{**step, **setting} if step["type"] == "ByteLevel" else step for step in splits]
        if config.get("fix_mistral_regex") and is_byte_level(self._outline) and self._has_mistrals_old_pattern():
            regex = patterns.known()["tekken"].regex
            split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            splits = [split, *splits[self._outline["pre_tokenizer"]["type"] == "Sequence" :]]
        return changes | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}}

    def _has_mistrals_old_pattern(self) -> bool:
        if self._outline["vocab_size"] <= 100_000 or not (model := self._model_config()):
            return False
        version = model.get("transformers_version")
        return not version or (int(version.partition(".")[0]) < 5 and model.get("model_type") in _MISTRAL_TYPES)

    def _added_tokens(self) -> list[Json]:
        """A class keeps only those that the settings list. A token with a role becomes special."""
        config = self._config
        of_file = {entry["content"]: entry for entry in self._outline.get("added_tokens") or []}
        listed: list[Json]
        if "added_tokens_decoder" in config:
            listed = [{**entry, "id": int(id_)} for id_, entry in (config["added_tokens_decoder"] or {}).items()]
        else:
            more, special = config.get("added_tokens", {}), {entry["content"] for entry in self._named()}
            listed = [_entry({"content": each, "id": more[each], "special": each in special}) for each in more]
            listed = [*(entry for entry in listed if entry["content"] not in of_file), *of_file.values()]
        entries = {} if self._kind in CLASSES.keys() - {PLAIN} else dict(of_file)
        entries |= {entry["content"]: entry for entry in sorted(listed, key=lambda entry: entry["id"])}
        for entry in self._named():
            known = entries.setdefault(content := entry["content"], entry)
            if entry.get("has_role"):
                entries[content] = {**known, "special": True}
        return list(entries.values())

    def _named(self) -> Iterator[Json]:
        """The tokens that the settings name, such as `eos_token` or `image_token`."""
        config, defaults = self._config, CLASSES[self._kind].roles if self._kind in CLASSES else {}
        roles = [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]
        others = []
        for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
            if not isinstance(more := config.get(key) or [], list | dict):
                raise TypeError(f"{key} must be a list of tokens, not {more!r}")
            roles += more.values() if isinstance(more, dict) else []
            others += more if isinstance(more, list) else []
        if not isinstance(config.get("extra_special_tokens", config.get("additional_special_tokens")), list):
            others += self._outline.get("symbols", [])
        yield from ({**_entry(token), "has_role": True} for token in roles if token)
        yield from (
            {**_entry(defaults[role]), "has_role": True, "optional": True} for role in defaults if role not in config
        )
        yield from map(_entry, filter(None, others))

    def conventions(self, vocabulary: Vocabulary) -> Conventions:
        config = self._config
        if self._kind in CLASSES:
            roles, _, side = CLASSES[self._kind]
            result = Conventions(padding_side=side)
            for role, token in roles.items():
                setattr(result, role, token if token in vocabulary.special_tokens else None)
        else:
            result = conventions.usual(vocabulary.special_tokens)
        result.library = "transformers"
        for name in (*ROLES, *CALL_SETTINGS):
            if name in config and (name in ROLES or config[name] is not None):
                value = config[name]["content"] if name in ROLES and isinstance(config[name], dict) else config[name]
                setattr(result, name, checked(name, value))

        def id_of(token: str | None) -> int | None:
            return None if token is None else vocabulary.added_ids.get(token.encode())

        ends = id_of(result.cls_token), id_of(result.sep_token)
        post = steps(self._outline.get("post_processor"))
        if self._kind == "RobertaTokenizer" and None not in ends:
            post = [{"type": "RobertaProcessing", "cls": ("", ends[0]), "sep": ("", ends[1])}]
            post[0] = {**post[0], "add_prefix_space": bool(config.get("add_prefix_space"))}
        elif self._kind == "GPTNeoXTokenizer" or "add_bos_token" in config or "add_eos_token" in config:
            tokens = [id_of(getattr(result, role)) if config.get(f"add_{role}") else None for role in ROLES[:2]]
            result.surround(*tokens)
            post = []
        for step in post:
            if step["type"] == "RobertaProcessing" and "trim_offsets" in config and self._kind != PLAIN:
                check_flag("trim_offsets", config["trim_offsets"])
                step = {**step, "trim_offsets": config["trim_offsets"]}
            _apply_post_processor(result, step)
        result.check_template(vocabulary.max_id)
        return result


def with_changes(description: Json, changes: Json) -> Json:
    """transformers gives a new id to a special token that has none, for which the model has no row."""
    vocab, entries = description["model"]["vocab"], []
    for entry in changes["added_tokens"]:
        is_new = entry["content"] not in vocab
        if is_new and "symbols" in description and entry.get("id", len(vocab)) < len(vocab):
            refuse_if(True, f"the added token {entry['content']!r} in the place of one of SentencePiece's")
        if "id" in entry or not is_new:
            entries.append(entry)
        elif not entry.get("optional"):
            raise ValueError(
                f"the special token {entry['content']!r} has no id: load and save it with transformers to add one"
            )
    return {**description, **changes, "model": description["model"] | changes.get("model", {}), "added_tokens": entries}


def _canonical(kind: object) -> str | None:
    return None if kind is None else _ALIASES.get(name := str(kind).removesuffix("Fast"), name)


def _defaults(outline: Json) -> dict[str, Any]:
    """The settings that the vocabulary's own file has."""
    defaults = dict(outline.get("settings", {}))
    if padding := outline.get("padding"):
        defaults |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"].lower()}
    if truncation := outline.get("truncation"):
        defaults["truncation_side"] = truncation.get("direction", "Right").lower()
    return defaults


def _entry(token: str | Json) -> Json:
    entry: Json = {"special": True, **(token if isinstance(token, Mapping) else {"content": token})}
    return {"normalized": not entry["special"], **entry}


def _apply_post_processor(result: Conventions, step: Json) -> None:
    kind = step["type"]
    if kind == "TemplateProcessing":
        result.single, result.pair = (_template(step, form) for form in ("single", "pair"))
    elif kind == "RobertaProcessing":
        first, last = Part(token=step["cls"][1]), Part(token=step["sep"][1])
        result.single, result.pair = [first, Part(0), last], [first, Part(0), last, last, Part(1), last]
    elif kind == "BertProcessing":
        result.single = [Part(token=step["cls"][1]), Part(0), Part(token=step["sep"][1])]
        result.pair = [*result.single, Part(1, type_id=1), Part(None, step["sep"][1], 1)]
    else:
        refuse_if(kind != "ByteLevel", f"the post-processor {kind}")
    if kind in ("ByteLevel", "RobertaProcessing") and step.get("trim_offsets", True):
        result.trims_offsets, result.keeps_first_space = True, step.get("add_prefix_space", True)


def _template(step: Json, form: str) -> list[Part]:
    parts = []
    for item in step[form]:
        if text := item.get("Sequence"):
            parts.append(Part("AB".index(text["id"]), type_id=text["type_id"]))
        else:
            token = item["SpecialToken"]
            parts += [Part(None, id_, token["type_id"]) for id_ in step["special_tokens"][token["id"]]["ids"]]
    return parts
