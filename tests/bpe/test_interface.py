"""Arguments, special tokens and errors, which are the same on every path."""

import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from samples import END

from kernelproof.bpe import texts
from kernelproof.bpe.cuda import upload
from kernelproof.bpe.cuda.program import TILE
from kernelproof.bpe.vocabulary import Vocabulary


def test_special_tokens_follow_tiktoken(tok):
    text = f"a {END} b"
    ordinary = [64, 1279, 91, 437, 1659, 5239, 91, 29, 275]
    assert tok.encode(text, allowed_special="all") == tok.encode(text, allowed_special={END}) == [64, 220, 50256, 275]
    assert tok.encode_ordinary(text) == tok.encode(text, disallowed_special=()) == ordinary
    for call in (tok.encode, tok.encode_to_tensor):
        with pytest.raises(ValueError, match=r"text holds the disallowed special token '<\|endoftext\|>' at .* 2\."):
            call(text)
    with pytest.raises(ValueError, match="disallowed"):
        tok.encode(text, allowed_special="all", disallowed_special={END})
    with pytest.raises(ValueError, match=r"texts\[1\] holds the disallowed special token 'b'"):
        tok.encode_batch(["a", "ab"], disallowed_special={"b"})
    with pytest.raises(TypeError, match="allowed_special"):
        tok.encode(text, allowed_special=END)


def test_several_special_tokens(make_tokenizer):
    longest = "«" + "x" * 28 + "»"
    tok = make_tokenizer(
        Vocabulary({bytes([b]): b for b in range(256)}, {"[a]": 300, "[b]": 301, "#": 302, longest: 9000})
    )
    assert tok.encode(f"[a][b]##{longest}z" * 500, allowed_special="all") == [300, 301, 302, 302, 9000, 122] * 500
    assert tok.encode("[a][b]", allowed_special={"[b]"}, disallowed_special=()) == [91, 97, 93, 301]
    with pytest.raises(ValueError, match=r"'\[b\]' at byte offset 3"):
        tok.encode("[a][b]#", allowed_special={"[a]"})
    assert tok.n_vocab == 9001


def test_each_form_of_text(tok):
    data = "naïve Noël's".encode()
    tensor = torch.tensor(list(data), dtype=torch.uint8)
    forms = [data.decode(), data, bytearray(data), memoryview(data), tensor.numpy(), tensor, tensor.to(tok.device)]
    expected = [2616, 38776, 1400, 26689, 75, 338]
    for form in forms:
        ids = tok.encode_to_tensor(form)
        assert (ids.tolist(), ids.dtype, ids.device) == (expected, torch.int32, tok.device)
    ids, offsets = tok.encode_batch_to_tensor(iter(forms))
    assert (ids.tolist(), ids.dtype, ids.device) == (expected * 7, torch.int32, tok.device)
    assert (offsets.tolist(), offsets.dtype, offsets.device) == (list(range(0, 43, 6)), torch.int64, tok.device)
    assert tok.encode(tensor[:0].to(tok.device)) == tok.encode(b"") == []


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (None, TypeError, "not NoneType"),
        (["a"], TypeError, "not list"),
        (torch.zeros(3), TypeError, "uint8"),
        (np.zeros(3, np.int32), TypeError, "uint8"),
        (torch.zeros(2, 2, dtype=torch.uint8), ValueError, "one dimension"),
    ],
)
def test_wrong_arguments_are_named(tok, text, error, message):
    with pytest.raises(error, match=f"^text .*{message}"):
        tok.encode(text)
    with pytest.raises(error, match=rf"^texts\[1\] .*{message}"):
        tok.encode_batch(["fine", text])


def test_one_text_is_not_a_batch(tok):
    with pytest.raises(TypeError, match="list of texts"):
        tok.encode_batch("abc")


def test_too_much_text_is_refused(kernels, monkeypatch):
    monkeypatch.setattr(texts, "MAX_BYTES", 50_000)
    monkeypatch.setattr(upload, "SHORT_BYTES", 1000)
    for text in ("a" * 50_001, "水" * 40_000, b"a" * 50_001):
        with pytest.raises(ValueError, match="one call takes 50,000"):
            kernels.encode(text)
    with pytest.raises(ValueError, match="one call takes 50,000"):
        kernels.encode_batch(["a" * 30_000] * 2)


def first_fault(data):
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def test_bad_utf8_is_reported_where_python_finds_it(tok):
    rng = random.Random(0)
    edges = b"a\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xf8\xff"
    units = [bytes([byte]) for byte in edges] + [b"\x80\x80", b"\xbf\xbf"] * 4 + [c.encode() for c in "é水🙂"] * 3
    for trial in range(1500):
        lead = TILE - 6 if trial % 5 == 0 else 0
        data = b"." * (lead + rng.randrange(18)) + b"".join(rng.choices(units, k=rng.randint(1, 4)))
        if (offset := first_fault(data)) is None:
            assert tok.decode_bytes(tok.encode(data)) == data
        else:
            with pytest.raises(ValueError, match=f"^text is not valid UTF-8 at byte offset {offset}$"):
                tok.encode(data)


def test_a_batch_reports_its_first_faulty_text(tok):
    with pytest.raises(ValueError, match=r"texts\[2\] is not valid UTF-8 at byte offset 1") as caught:
        tok.encode_batch([b"ok", b"", b"a\xe6\xb0", b"\xb4"])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ValueError, match=r"texts\[1\] is not valid UTF-8 at byte offset 0"):
        tok.encode_batch(["水", b"\xb4"])
    with pytest.raises(ValueError, match=r"texts\[0\] holds"):
        tok.encode_batch([END, b"\xff"])
    assert tok.encode("hello world") == [31373, 995]


def test_decode(tok, oracle):
    ids = random.Random(0).choices(range(50_257), k=2000)
    assert tok.decode(ids) == tok.decode(torch.tensor(ids, device=tok.device)) == oracle.decode(ids)
    assert tok.decode_batch(np.array([[31373], [50256]])) == ["hello", END]
    with pytest.raises(UnicodeDecodeError):
        tok.decode([157], errors="strict")
    with pytest.raises(ValueError, match="50257"):
        tok.decode([50_257])
    with pytest.raises(TypeError, match="integers"):
        tok.decode([1.0])


def test_the_library_loads_nothing_of_the_lab():
    code = "import sys; from kernelproof import Tokenizer; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "kernelproof.bpe" in modules
    assert not {"kernelproof.lab", "pandas", "matplotlib", "IPython", "transformers"} & set(modules)


def test_tiktokens_other_arguments(tok):
    assert tok.encode(END, disallowed_special=None) == tok.encode_ordinary(END)
    assert tok.encode_batch(["a"], num_threads=2) == tok.encode_ordinary_batch(["a"], num_threads=2) == [[64]]
    assert tok.decode_batch([[64]], num_threads=2) == ["a"]


def test_a_buffer_can_be_trimmed_at_the_reported_offset(tok):
    buffer = bytearray(b"hello\xe6\xb0")
    with pytest.raises(ValueError, match="UTF-8") as caught:
        tok.encode(buffer)
    del buffer[caught.value.offset :]
    assert tok.encode(buffer) == [31373]


def test_pickling(tok):
    restored = pickle.loads(pickle.dumps(tok))
    assert (restored.encode("hello world"), restored.device) == ([31373, 995], tok.device)
