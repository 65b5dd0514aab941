"""transformers' common tokenizer tests, from its sdist, with the GPU path forced for every length."""

import json
import os
import subprocess
import sys
from collections import Counter

import copies
import pytest
import transformers
from packages import fetch
from samples import GPT2

pytest.importorskip("parameterized")

SOURCES = {
    "GPT2Tokenizer": lambda: GPT2,
    "RobertaTokenizer": lambda: "FacebookAI/roberta-base",
    "LlamaTokenizer": lambda: copies.path_of("Llama 2"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("encoder", ["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_case_that_passes_on_the_original_passes(tmp_path, kind, encoder):
    files = "tests/test_tokenization_common.py", "tests/test_*_backend_mixin.py"
    tests = fetch(f"transformers=={transformers.__version__}", *files, sdist=True) / "tests"
    getattr(transformers, kind).from_pretrained(SOURCES[kind]()).save_pretrained(saved := tmp_path / "tokenizer")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "in_place_of_transformers", tests, kind, saved, encoder, tmp_path / "outcomes"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    outcomes = json.loads((tmp_path / "outcomes").read_text())
    assert {case: found["accelerated"] for case, found in outcomes.items() if found["original"] == "ok"} == {}
    passed = [found["calls"] for found in outcomes.values() if found["accelerated"] == "ok"]
    calls = sum(map(Counter, passed), Counter())
    on_our_path = sum(bool(found.get("ours")) for found in passed)
    print(f"{kind}: {len(passed)} of {len(outcomes)} pass, {on_our_path} of them on our path; calls: {dict(calls)}")
    assert len(passed) >= 50 and on_our_path >= 25 and calls["ours"] > 4 * calls["theirs"]
