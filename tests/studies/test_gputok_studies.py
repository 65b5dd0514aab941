import random
from functools import partial
from itertools import combinations

import pandas as pd
import pytest
from samples import END, GPT2, MANUAL

from kernelproof.lab import Process, Run, Suite, style
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.worker import Worker
from kernelproof.studies.gputok import reference, texts, vocabularies
from kernelproof.studies.gputok.experiments import (
    breakdown,
    cold_start,
    first_input,
    generation,
    parity,
    streaming_process,
)
from kernelproof.studies.gputok.experiments.latency import Latency
from kernelproof.studies.gputok.experiments.throughput import STR_LIST, Resident, Throughput
from kernelproof.studies.gputok.providers import Ours, Tiktoken, TokenizerProvider
from kernelproof.studies.gputok.workloads import Batch, Bulk, Prompt, Texts


class Constant(TokenizerProvider):
    name, make = "other", staticmethod(lambda source: None)

    def encode(self, tokenizer, text):
        return [64]


@pytest.fixture
def run(project, shown):
    return Run("10_bpe_parity", device="cpu")


@pytest.fixture
def gpt2(oracle):
    return vocabularies.PaperSource(GPT2, style.TIKTOKEN, oracle, GPT2)


def test_windows_have_the_length_asked_for(gpt2, oracle):
    short, long = (Prompt(gpt2, MANUAL[:20_000], tokens) for tokens in (256, 10_000))
    for prompt in short, long:
        assert all(abs(len(oracle.encode(prompt.input(call))) - prompt.tokens) <= 2 for call in range(16))
    assert len({short.input(call) for call in range(32)}) == 16
    assert short.input(0) is not short.input(0)


def test_what_a_provider_cannot_take_is_removed():
    assert texts.usable_by_all(f"a{END}b") == "a\nb"
    assert texts.usable_by_all(" " * 10**6 + "x") == " " * (texts.LONGEST_PIECE + 1) + "x"
    with pytest.raises(ValueError, match=r"multilingual: .* end-of-text"):
        texts.usable_by_all(END, "multilingual")


def test_mismatches_are_counted_by_place(vocabulary, oracle):
    expected = oracle.encode("hello big world")
    assert reference.mismatches(expected, expected, vocabulary) == 0
    assert reference.mismatches(oracle.encode("hel") + oracle.encode("lo big world"), expected, vocabulary) == 2
    assert reference.mismatches(expected[:-1], expected, vocabulary) == 1


def test_similarity():
    assert generation.similarity("A b", "a B") == (1, 1, 1)
    assert generation.similarity("", "abc") == (0, 0, 0)
    assert generation.similarity("ab cd", "ab") == pytest.approx((1 / 2, 2 / 5, 2 / 5))


def test_sequence_similarity_is_the_longest_common_subsequence():
    def subsequences(text):
        return {part for size in range(len(text) + 1) for part in combinations(text, size)}

    rng = random.Random(0)
    for _ in range(50):
        a, b = ("".join(rng.choices("abc", k=rng.randint(1, 8))) for _ in range(2))
        longest = max(map(len, subsequences(a) & subsequences(b)))
        assert generation.similarity(a, b)[2] == longest / max(len(a), len(b))


def test_the_score_that_moves_most_decides():
    base = [(style.TIKTOKEN, prompt, 0.5, 0.5, 0.5) for prompt in range(4)]
    other = [("other", prompt, 0.51, 0.5, 0.5 if prompt else 0.3) for prompt in range(4)]
    scores = pd.DataFrame(base + other, columns=["contender", "prompt", *generation.SCORES])
    assert generation.largest_difference(scores, "other").value == pytest.approx(-0.05)


def test_passages_fall_back_to_any_cut():
    prompt, truth = generation.passages("short line\n" * 200, 5)[0]
    assert (len(prompt), len(truth)) == (384, 512)
    with pytest.raises(ValueError, match="405 characters"):
        generation.passages("tiny", 5)


def test_allocation_share_is_of_the_api_time_alone():
    call = {"contender": style.DESIGN, "seconds": 1.0, "allocation": 3.0, "kernels": 0.5, "copies": 0.5}
    assert breakdown.allocation_share(pd.DataFrame([call] * 5)).value == 0.75


def test_the_vocabularies_notebook(execute):
    tables = execute("15_bpe_vocabularies", vocabularies=[vocabularies.ROBERTA]).tables
    ours = tables["parity"].query("contender == @style.OURS")
    assert list(ours["text"]) == ["English", "code", "Chinese", "mixed scripts", "stress strings"]
    assert (ours["tokens"].min() > 1000, ours["wrong"].sum()) == (True, 0)
    assert {style.OURS, style.HUGGING_FACE} <= set(tables["latency"]["contender"])


def test_the_first_input_notebook(execute):
    tables = execute("16_bpe_first_input", vocabularies=[vocabularies.R50K], lengths=[16, 64], texts=3).tables
    assert {style.OURS, style.TIKTOKEN, style.HUGGING_FACE} <= set(tables["batch"]["contender"])
    assert set(tables["prompts"]["tokens"]) == {16, 64}
    assert len(tables["accelerate"].groupby(["call", "tokens", "contender"])) == 8
    (messages, tokens, ids), *others = tables["chat"][["messages", "tokens", "ids"]].drop_duplicates().to_numpy()
    assert (messages, tokens, others) == (9, 2000, []) and 2000 + 4 * messages < ids < 2200


@pytest.mark.thorough
def test_each_start_is_given_to_its_vocabulary(project, rank_files):
    run = Run("16_bpe_first_input", device="cpu")
    sources = vocabularies.available(run, [vocabularies.R50K, "p50k_base"], [], None)
    starts = first_input.starts(sources, samples=1)
    assert starts["vocabulary"].tolist() == [vocabularies.R50K] * 3 + ["p50k_base"] * 3
    assert starts["contender"].tolist() == [first_input.FIRST_LOAD, style.OURS, "Hugging Face (backend)"] * 2
    assert starts["call"].tolist() == [*["from_pretrained"] * 2, "from_file", *["from_tiktoken"] * 2, "from_file"]
    assert (starts["seconds"] > 0).all()


def test_wrong_ids_are_counted_for_a_peer_and_fatal_for_ours(run):
    suite, source = Suite(run, [Ours(), Constant()]), vocabularies.find(vocabularies.R50K)
    counts = suite.measure(parity.TextParity, [Texts(source, ("a", "b", "c"))], timed=False).checks
    assert counts.set_index("contender")["wrong"]["other"] == 2
    rates = suite.measure(Resident, [Bulk(source, "Some text.", 100)], [Ours.name], samples=1).samples
    assert set(rates["bytes"]) == {99}
    source.ids = lambda texts: [[64] * len(text) for text in texts]
    for benchmark, workload in [
        (parity.TextParity, Texts(source, ("b",))),
        (first_input.ModelInput, Batch(source, "b", 2)),
        (partial(Latency, strict=False), Prompt(source, "b c", 2)),
    ]:
        with pytest.raises(AssertionError, match="kernelproof at vocabulary=r50k_base"):
            suite.measure(benchmark, [workload], [Ours.name])


def test_a_peer_with_other_ids_is_timed_only_on_request(run, gpt2):
    suite, prompt = Suite(run, [Tiktoken(), Constant()]), Prompt(gpt2, MANUAL[:500], 16)
    assert not tidy.has(suite.measure(Latency, [prompt], samples=1).samples, "other")
    assert suite.reason(prompt, "other").startswith("other failed its check")
    assert tidy.has(suite.measure(partial(Latency, strict=False), [prompt], samples=1).samples, "other")


def test_a_provider_runs_in_its_own_process(run, gpt2):
    suite = Suite(run, [Ours(variant=STR_LIST), Tiktoken(variant=STR_LIST, process=Process())])
    for benchmark, workload in (Latency, Prompt(gpt2, MANUAL[:500], 16)), (Throughput, Bulk(gpt2, "Some text.", 100)):
        samples, checks = suite.measure(benchmark, [workload], samples=2)
        assert list(samples["contender"]) == [name for name in suite.providers for _ in range(2)]
    assert list(checks["bytes"]) == [99, 99]
    assert Tiktoken.make not in gpt2._loaded


def test_what_a_fresh_interpreter_times_is_not_imported_before():
    with Worker() as worker:
        worker.call(callable, cold_start.first_result)
        worker.call(callable, streaming_process.timed)
        modules = set(worker.call(eval, "list(__import__('sys').modules)"))
    assert not {"torch", "pandas", "cloudpickle", "kernelproof.bpe", "kernelproof.lab"} & modules
