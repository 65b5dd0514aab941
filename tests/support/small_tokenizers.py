"""transformers' tokenizer classes over vocabularies that take milliseconds to build, and a strict comparison."""

import copy
import functools
import json

import numpy as np
import tokenizers
import torch
import transformers
from samples import END, MANUAL
from tokenizers import AddedToken, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}{% endgeneration %}{% else %}{{ message.content }}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)


def trained(pre_tokenizer, first_tokens, alphabet=(), start=0):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    options = {"special_tokens": first_tokens, "initial_alphabet": list(alphabet), "show_progress": False}
    backend.train_from_iterator([MANUAL[start:][:20_000]], tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def byte_level(*first_tokens, start=0):
    return trained(pre_tokenizers.ByteLevel(False), list(first_tokens), pre_tokenizers.ByteLevel.alphabet(), start)


def metaspace():
    return trained(pre_tokenizers.Metaspace(), ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])


def _roberta():
    mask = AddedToken("<mask>", lstrip=True, special=True)
    return transformers.RobertaTokenizer(**byte_level("<s>", "<pad>", "</s>", "<unk>"), mask_token=mask)


def _whisper():
    tokens = [f"<|{name}|>" for name in ("startoftranscript", "en", "zh", "de", "translate", "transcribe")]
    return transformers.WhisperTokenizer(**byte_level(END), extra_special_tokens=[*tokens, "<|notimestamps|>"])


def _plain():
    """With a template that has type ids, and puts a pair's second text first."""
    backend = tokenizers.Tokenizer.from_str(original("GPT-2").backend_tokenizer.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A:2 {END}:1", pair=f"{END} $B:1 {END}:3 $A", special_tokens=[(END, 0)]
    )
    names = ["input_ids", "token_type_ids"]
    return transformers.TokenizersBackend(tokenizer_object=backend, pad_token=END, model_input_names=names)


_MAKERS = {
    "GPT-2": lambda: transformers.GPT2Tokenizer(**byte_level(END), pad_token=END, chat_template=CHAT_TEMPLATE),
    "RoBERTa": _roberta,
    "Qwen": lambda: transformers.Qwen2Tokenizer(**byte_level(END)),
    "Llama": lambda: transformers.LlamaTokenizer(**metaspace(), add_bos_token=True, pad_token="</s>"),
    "Gemma": lambda: transformers.GemmaTokenizer(**metaspace()),
    "plain": _plain,
    "Code Llama": lambda: transformers.CodeLlamaTokenizer(**metaspace()),
    "Whisper": _whisper,
    "NLLB": lambda: transformers.NllbTokenizer(**metaspace(), extra_special_tokens=["eng_Latn", "fra_Latn"]),
    "BERT": lambda: transformers.BertTokenizer({name: id_ for id_, name in enumerate(["[UNK]", "the", "##s"])}),
    "T5": lambda: transformers.T5Tokenizer(extra_ids=2),
    "ByT5": transformers.ByT5Tokenizer,
}
_made = functools.cache(lambda name: _MAKERS[name]())


def original(name):
    return copy.deepcopy(_made(name))


def described(value):
    """Equal for two values only if their types, order of keys, dtypes, shapes and devices are too."""
    if isinstance(value, transformers.BatchEncoding):
        return type(value), type(value.data), value.n_sequences, described(list(value.items()))
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.device, described(value.tolist())
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), value


def outcome(call, tokenizer):
    try:
        return described(call(tokenizer))
    except Exception as error:
        return type(error), str(error)
