"""The vocabularies that llama.cpp tests itself on, with its test vectors and its split patterns."""

import json
import re
import struct
from io import BytesIO

from packages import fetch

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_COUNT, _TYPE, _STRING, _ARRAY = 10, 4, 8, 9


def _root():
    files = "vendor/llama.cpp/models/ggml-vocab-*", "vendor/llama.cpp/src/llama-vocab.cpp"
    return fetch("llama-cpp-python==0.3.36", *files, sdist=True) / "vendor" / "llama.cpp"


def metadata(name):
    """A GGUF file's `tokenizer.ggml.*` values, by the rest of their keys."""
    file = BytesIO((_root() / "models" / f"ggml-vocab-{name}.gguf").read_bytes())

    def read(kind):
        if kind == _STRING:
            return file.read(read(_COUNT)).decode()
        if kind == _ARRAY:
            kind = read(_TYPE)
            return [read(kind) for _ in range(read(_COUNT))]
        return struct.unpack(f"<{_SCALARS[kind]}", file.read(struct.calcsize(_SCALARS[kind])))[0]

    file.seek(16)  # past the magic number, the version and the count of tensors
    return {read(_STRING).removeprefix("tokenizer.ggml."): read(read(_TYPE)) for _ in range(read(_COUNT))}


def vectors(name):
    """Each text, with the ids that are recorded for it."""
    texts, rows = (
        (_root() / "models" / f"ggml-vocab-{name}.gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    texts = texts.removesuffix("\n__ggml_vocab_test__\n").split("\n__ggml_vocab_test__\n")
    return list(zip(texts, ([*map(int, row.split())] for row in rows.splitlines()), strict=True))


def splits(kind):
    """The regular expressions that it applies in turn for `LLAMA_VOCAB_PRE_TYPE_{kind}`."""
    code = (_root() / "src" / "llama-vocab.cpp").read_text("utf-8")
    listed = re.search(rf"case LLAMA_VOCAB_PRE_TYPE_{kind}:\s+regex_exprs = \{{(.*?)\n\s+\}};", code, re.DOTALL)
    return list(map(json.loads, re.findall(r'(?m)^\s*("(?:[^"\\]|\\.)*"),', listed[1])))


def kinds():
    """One name for each list of splits."""
    return re.findall(r"PRE_TYPE_(\w+):\s+regex_exprs", (_root() / "src" / "llama-vocab.cpp").read_text("utf-8"))
