"""The ids that llama.cpp records, and those of SentencePiece, whose models many a `tokenizer.json` is made from."""

import copies
import llama_cpp
import pytest
from marks import thorough
from samples import CORPORA, MANUAL

from kernelproof.studies.gputok import stress

# With the two below, each of its BPE vocabularies that has test vectors.
GGUF = {
    "r50k_base": "gpt-2",
    "Llama 3": "llama-bpe",
    "Qwen": "qwen2",
    "Qwen without NFC": "qwen35",
    "Pythia": "mpt",
    "Falcon": "falcon",
    "StarCoder": "starcoder",
    "DeepSeek Coder": "deepseek-coder",
    "DeepSeek LLM": "deepseek-llm",
    "Llama 2": "llama-spm",
    "Phi-3": "phi-3",
    "Gemma 4": "gemma-4",
}
IN_CI = "r50k_base", "Llama 3", "Qwen", "Pythia", "Falcon", "Llama 2"


def check_vectors(tok, source, gguf):
    texts, recorded = map(list, zip(*llama_cpp.vectors(gguf), strict=True))
    assert len(texts) >= 46
    assert tok.encode_ordinary_batch(texts) == source.ids(texts) == recorded


@pytest.mark.parametrize("name", [name if name in IN_CI else thorough(name) for name in GGUF], scope="module")
def test_llama_cpps_vectors(each, source):
    check_vectors(each, source, GGUF[source.name])


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "gguf"), [("Refact", "refact"), ("Command R", "command-r")])
def test_the_vectors_of_those_that_split_as_starcoder_does(source, gguf):
    check_vectors(source.ours, source, gguf)
    ids = list(range(2000))  # among Command R's are emoji to which no text encodes
    assert source.ours.decode(ids) == source.load_backend().decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(("name", "version"), [("Mistral 7B", ".v1"), thorough("Mistral v3", ".v3")], scope="module")
def test_sentencepieces_ids(each, name, version):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = sentencepiece.SentencePieceProcessor(model_file=str(copies.mistral_file(version)))
    texts = [MANUAL[:30_000], stress.source_code()[-30_000:], *(path.read_bytes().decode() for path in CORPORA)]
    texts += stress.random_strings(0, 2000)
    if each.vocabulary.prefix == "first":  # SentencePiece adds its space even to a text that starts with one
        texts = [text.lstrip(" ▁") for text in texts]
    for text, ours in zip(texts, each.encode_ordinary_batch(texts), strict=True):
        assert ours == model.encode(text), ascii(text[:300])
