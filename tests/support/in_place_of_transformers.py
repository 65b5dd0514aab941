"""Runs transformers' common tokenizer tests on accelerated tokenizers, and writes what became of each case as JSON.

Arguments: the folder of their tests, a tokenizer's class, its folder, the encoder to force, and the file to write.
A case that does not pass is run again on the original class.
"""

import functools
import importlib
import json
import sys
import types
import unittest
from collections import Counter
from pathlib import Path

import pytest
import transformers
from forced_acceleration import force
from samples import MANUAL

from kernelproof import accelerate
from kernelproof.bpe.accelerated import accelerator, calls, classes
from kernelproof.bpe.vocab import loading

counts = Counter()


def their_cases(tests, kind, pretrained, scratch):
    sys.modules["theirs"] = package = types.ModuleType("theirs")
    package.__path__ = [tests]
    common = importlib.import_module("theirs.test_tokenization_common")
    (scratch / "fixtures").mkdir()  # the sdist has none
    (scratch / "fixtures" / "sample_text.txt").write_text(MANUAL[:4000], "utf-8")
    common.get_tests_dir = lambda: scratch
    settings = {"tokenizer_class": getattr(transformers, kind), "from_pretrained_id": pretrained}
    for mixin in (common.TokenizerTesterMixin, common.TokenizersBackendTesterMixin):
        yield type(mixin.__name__, (mixin, unittest.TestCase), settings)


def outcome_of(case, name):
    result = case(name).run(unittest.TestResult())
    if problems := result.errors + result.failures:
        return problems[0][1]
    return "skipped" if result.skipped else "ok"


def counted(name, function):
    def count(*args, **kwargs):
        result = function(*args, **kwargs)
        counts[name] += result is not None
        return result

    return functools.wraps(function)(count)


def accelerate_every_tokenizer(patch, encoder):
    force(patch, encoder)
    load = transformers.PreTrainedTokenizerBase.from_pretrained.__func__
    accelerated = classmethod(lambda *args, **kwargs: accelerate(load(*args, **kwargs)))
    patch.setattr(transformers.PreTrainedTokenizerBase, "from_pretrained", accelerated)
    for module, name in ((loading, "from_backend"), (accelerator, "GpuEncoder")):  # each case loads its own tokenizer
        patch.setattr(module, name, functools.lru_cache(4)(getattr(module, name)))
    patch.setattr(calls, "encode", counted("ours", calls.encode))
    patch.setattr(calls, "tokenize", counted("ours", calls.tokenize))
    patch.setattr(classes, "_encode_on_cpu", counted("theirs", classes._encode_on_cpu))


def main(tests, kind, pretrained, encoder, output):
    outcomes = {}
    for case in their_cases(tests, kind, pretrained, Path(output).parent):
        case.setUpClass()
        with pytest.MonkeyPatch.context() as patch:
            accelerate_every_tokenizer(patch, encoder)
            ours = {}
            for name in unittest.defaultTestLoader.getTestCaseNames(case):
                counts.clear()
                ours[name] = {"accelerated": outcome_of(case, name), "calls": dict(counts)}
        for name, found in ours.items():
            original = None if found["accelerated"] == "ok" else outcome_of(case, name)
            outcomes[f"{case.__name__}.{name}"] = {**found, "original": original}
        case.tearDownClass()
    Path(output).write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
