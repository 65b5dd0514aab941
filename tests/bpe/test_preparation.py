"""Added tokens, prefix spaces and merges by characters, against Hugging Face's library on small random tokenizers."""

import functools
import random
import tracemalloc

import pytest
from marks import thorough
from samples import MANUAL
from small_tokenizers import original
from tiny_tokenizers import BYTE_LEVEL, METASPACE, build, random_text

from kernelproof.bpe.corpus import tokenize_files
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.cuda import program, upload
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.pretokenize.cut_points import Cuts
from kernelproof.bpe.pretokenize.special_rules import NOTHING
from kernelproof.bpe.vocab import loading

QUICK = "NFC and prefix space", "Prepend"
KINDS = [kind if kind in QUICK else thorough(kind) for kind in (*BYTE_LEVEL, *METASPACE)]
SEEDS = range(6)

built = functools.cache(build)


def texts_for(vocabulary, seed, count=150):
    rng, contents = random.Random(seed), [token.content for token in vocabulary.added]
    return [random_text(rng, rng.choice([0, 1, 2, 5, 12, 30]), contents) for _ in range(count)]


def expected(theirs, texts, splits=False):
    theirs.encode_special_tokens = splits
    return theirs.encode_batch(texts, add_special_tokens=False)


def check(tok, theirs, texts, splits=False):
    ours = tok.encode_batch(texts, split_special_tokens=splits)
    for text, ids, right in zip(texts, ours, expected(theirs, texts, splits), strict=True):
        assert ids == right.ids, ascii((text[:200], tok.vocabulary.added))


@pytest.mark.parametrize("kind", KINDS)
def test_short_texts_and_their_join(make_tokenizer, kind):
    for seed in SEEDS:
        theirs, vocabulary = built(kind, seed)
        tok, texts = make_tokenizer(vocabulary), texts_for(vocabulary, seed)
        for splits in False, True:
            check(tok, theirs, texts, splits)
            joined = "".join(texts) * 3
            assert tok.encode(joined, split_special_tokens=splits) == expected(theirs, [joined], splits)[0].ids


@pytest.mark.parametrize("kind", KINDS)
def test_offsets(make_tokenizer, kind):
    """Hugging Face's overlap where a token starts in the white space that another strips, and ours do not."""
    for seed in SEEDS:
        theirs, vocabulary = built(kind, seed)
        texts = texts_for(vocabulary, seed)
        ours = make_tokenizer(vocabulary)(texts, return_offsets_mapping=True).offset_mapping
        for text, offsets, right in zip(texts, ours, expected(theirs, texts), strict=True):
            found = [token for token in vocabulary.added if token.id in right.ids]
            if any(token.rstrip for token in found) and any(token.content[0].isspace() for token in found):
                assert all(0 <= start < end <= len(text) for start, end in offsets)
            else:
                assert list(map(tuple, offsets)) == right.offsets, ascii((text, vocabulary.added))


@pytest.mark.parametrize("kind", KINDS)
def test_runs_across_tiles(make_tokenizer, kind, monkeypatch):
    monkeypatch.setattr(upload, "HOST_ENCODED_CHARACTERS", 0)  # so that the length is known only on the GPU
    for seed in SEEDS[:2]:
        theirs, vocabulary = built(kind, seed)
        tok, rng = make_tokenizer(vocabulary), random.Random(seed)
        contents, tile = [token.content for token in vocabulary.added], program.tile_bytes(Variant.of(vocabulary))
        runs = [unit * (5000 // len(unit)) for unit in (" ", "▁", "\u2003", "ab", "水", "🙂", *contents[:3])]
        texts = [rng.choice(contents) + run + rng.choice(contents) + "é" for run in runs]
        texts += ["c" * (tile - back) + content + "▁ é" for back in range(4) for content in contents[:3]]
        check(tok, theirs, texts)
        for text in texts[::3]:
            assert tok.encode(text, split_special_tokens=False) == expected(theirs, [text])[0].ids


@pytest.mark.parametrize("kind", KINDS)
def test_errors_name_the_place_in_the_text_as_given(make_tokenizer, kind):
    vocabulary = next(each for seed in range(20) if (each := built(kind, seed)[1]).special_tokens)
    tok, special, before = make_tokenizer(vocabulary), min(vocabulary.special_tokens), "z▁ze\u0301z" * 700
    size = len(before.encode())
    with pytest.raises(ValueError, match=rf"texts\[1\] is not valid UTF-8 at byte offset {size}$"):
        tok.encode_batch(["z", before.encode() + b"\xe2\x96z"], allowed_special="all")
    others = set(vocabulary.special_tokens) - {special}
    for allowed in (), others:
        with pytest.raises(ValueError, match=rf"texts\[1\] holds the disallowed .* offset {2 * 5000}\."):
            tok.encode_batch(["z", "ñ" * 5000 + special], allowed_special=allowed, disallowed_special={special})


@pytest.mark.parametrize("kind", [*BYTE_LEVEL, *METASPACE])
def test_a_cut_never_changes_the_ids(kind):
    tried = 0
    for seed in SEEDS[:4]:
        theirs, vocabulary = built(kind, seed)
        encoder, cuts, texts = CpuEncoder(vocabulary), Cuts(vocabulary), texts_for(vocabulary, seed, 60)
        rules = vocabulary.special_tokens, NOTHING
        for text, right in zip(texts, expected(theirs, texts), strict=True):
            for place in cuts.places(text):
                halves = encoder.encode(text[:place], *rules), encoder.encode(text[place:], *rules, continues=True)
                assert halves[0].tolist() + halves[1].tolist() == right.ids, ascii((text, place, vocabulary.added))
                tried += 1
    assert tried > 100


def test_the_cpu_merges_a_text_without_a_pattern_in_parts():
    theirs, text = original("Llama").backend_tokenizer, MANUAL[:20_000]
    encoder = CpuEncoder(loading.from_backend(theirs.to_str()))
    assert encoder.encode_to_list(text, NOTHING, NOTHING) == theirs.encode(text, add_special_tokens=False).ids
    tracemalloc.start()
    encoder.encode_to_list(text, NOTHING, NOTHING)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(text)  # in one piece it takes over 160


@pytest.mark.parametrize("kind", KINDS)
def test_a_corpus_is_cut_without_a_second_prefix(make_tokenizer, kind, tmp_path):
    theirs, vocabulary = built(kind, 0)
    texts = ["a" + "".join(texts_for(vocabulary, seed)) for seed in range(2)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text.encode())
    files, tok = sorted(tmp_path.glob("*.txt")), make_tokenizer(vocabulary)
    shards = tokenize_files(files, tmp_path / "out", tok, shard_bytes=1024, allow_special=True, format="text")
    assert [ids.tolist() for ids in shards] == [row.ids for row in expected(theirs, texts)]
