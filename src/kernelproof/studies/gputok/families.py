"""Where each family's files are, and what its publisher's code adds to a rank file."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.bpe.vocab.hub import FILE_NAME


@dataclass(frozen=True)
class Family:
    """`copy` is its name in the folder `rank_files`: a rank file if it has a `pattern`, else a tokenizer's folder.

    A copy that is not the publisher's own file says what it is in a `.note` file beside it.
    """

    hub_name: str
    copy: str = ""
    pattern: str = ""
    specials: Sequence[str] = ()  # in the order of their ids
    hub_file: str = FILE_NAME


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SYMBOLS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(restriction: str = "", ending: str = "") -> str:
    upper, lower = (
        rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]",
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]",
    )
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA_3_SPLIT = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
QWEN_SPLIT = LLAMA_3_SPLIT.replace("{1,3}", "")
_LLAMA_4_SPLIT = "|".join([_cased_words(ending=f"{_CONTRACTION}?"), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES])
_TEKKEN_SPLIT = "|".join([_cased_words(), r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES])
_KIMI_WORDS = _cased_words(r"&&[^\p{Han}]", f"{_CONTRACTION}?")
_KIMI_SPLIT = "|".join([r"[\p{Han}]+", _KIMI_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])

_LLAMA_ROLES = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_RESERVED = (f"reserved_special_token_{number}" for number in range(256))
_LLAMA_SPECIALS = [f"<|{_LLAMA_ROLES.get(place) or next(_LLAMA_RESERVED)}|>" for place in range(256)]
_TEKKEN_ROLES = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
_TEKKEN_SPECIALS = [*_TEKKEN_ROLES, *(f"<SPECIAL_{id_}>" for id_ in range(len(_TEKKEN_ROLES), 1000))]
_KIMI_SPECIALS = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>"]

# But for Llama 3, a rank file gets the names of only its first special tokens.
FAMILIES = {
    "Llama 3": Family("meta-llama/Meta-Llama-3-8B", "llama3.tiktoken", LLAMA_3_SPLIT, _LLAMA_SPECIALS),
    "Llama 4": Family("meta-llama/Llama-4-Scout-17B-16E", "llama4.tiktoken", _LLAMA_4_SPLIT, _LLAMA_SPECIALS[:2]),
    "Qwen": Family("Qwen/Qwen3-0.6B", "qwen.tiktoken", QWEN_SPLIT, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]),
    "GLM-4": Family("zai-org/glm-4-9b-chat-hf", "glm4.tiktoken", LLAMA_3_SPLIT, ["<|endoftext|>", "[MASK]", "[gMASK]"]),
    "RoBERTa": Family("FacebookAI/roberta-base"),
    "SmolLM2": Family("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "StarCoder": Family("bigcode/starcoder2-3b", "starcoder"),
    "Pythia": Family("EleutherAI/pythia-70m"),
    "ModernBERT": Family("answerdotai/ModernBERT-base"),
    "OLMo 2": Family("allenai/OLMo-2-1124-7B", "olmo2"),
    "Phi-4": Family("microsoft/phi-4", "phi4"),
    "Whisper": Family(
        "openai/whisper-tiny", "whisper.tiktoken", GPT2_SPLIT, ["<|endoftext|>", "<|startoftranscript|>"]
    ),
    "DeepSeek V3": Family("deepseek-ai/DeepSeek-V3", "deepseek3"),
    "Tekken": Family("mistralai/Mistral-Nemo-Instruct-2407", "tekken.tiktoken", _TEKKEN_SPLIT, _TEKKEN_SPECIALS),
    "Qwen 3.5": Family("Qwen/Qwen3.5-0.8B", "qwen35"),
    "Kimi K2": Family("moonshotai/Kimi-K2-Instruct", "kimi.tiktoken", _KIMI_SPLIT, _KIMI_SPECIALS, "tiktoken.model"),
    "Falcon": Family("tiiuae/falcon-7b", "falcon"),
    "Llama 2": Family("meta-llama/Llama-2-7b-hf", "llama2"),
    "Mistral 7B": Family("mistralai/Mistral-7B-v0.1", "mistral"),
    "Gemma 4": Family("google/gemma-4-E2B-it", "gemma4"),
}
