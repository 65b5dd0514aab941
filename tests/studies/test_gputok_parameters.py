"""Each parameter of the tokenizer's notebooks takes effect, and a reader's function joins them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from marks import thorough
from samples import GPT2, MANUAL

from kernelproof import Tokenizer
from kernelproof.lab import Run, Suite, style
from kernelproof.lab.bench import timing
from kernelproof.studies.gputok import providers, texts, vocabularies
from kernelproof.studies.gputok.experiments import breakdown, first_input, generation, latency, parity, throughput
from kernelproof.studies.gputok.workloads import Batch, Bulk, Prompt, Text

MINE = "yours (mine)"
EXAMPLE = '# suite.add("mine", encode=my_encode)'


@pytest.fixture
def run(project, shown):
    return Run("10_bpe_parity", device="cpu")


@pytest.fixture
def gpt2(oracle):
    return vocabularies.PaperSource(GPT2, style.TIKTOKEN, oracle, GPT2)


@pytest.fixture
def corpus(tmp_path):
    (file := tmp_path / "corpus.txt").write_text(MANUAL[:5000])
    return str(file)


def with_the_example_line(cells):
    assert sum(EXAMPLE in cell.source for cell in cells) == 1
    return [SimpleNamespace(source=c.source.replace(EXAMPLE, EXAMPLE[2:]), metadata=c.metadata) for c in cells]


@pytest.mark.parametrize(
    ("notebook", "name", "value"),
    [
        ("02_build_bpe", "length", 2**22 + 1),
        ("02_build_bpe", "model", "/no/such/folder"),
        ("11_bpe_latency", "cut_length", 3001),
        ("11_bpe_latency", "windows", 0),
        ("11_bpe_latency", "rank_files", "absent"),
        ("12_bpe_time_breakdown", "cut_length", 0),
        ("12_bpe_time_breakdown", "text_bytes", -1),
        ("12_bpe_time_breakdown", "authors_code", "absent"),
        ("13_bpe_generation", "new_tokens", 1024),
        ("13_bpe_generation", "kept_ids", "absent/ids.json"),
        ("14_bpe_throughput", "multilingual", "absent.txt"),
        ("14_bpe_throughput", "document_characters", 0),
        ("15_bpe_vocabularies", "length", 0),
        ("16_bpe_first_input", "text_characters", 10**7),
        ("16_bpe_first_input", "chat_tokens", 0),
        ("16_bpe_first_input", "chat_model", "/no/such/folder"),
        ("16_bpe_first_input", "chat_model", GPT2),
        thorough("17_bpe_corpus", "folder", "absent"),
        ("50_pipeline", "clusters", 0),
        ("50_pipeline", "tokens", 0),
        ("50_pipeline", "files", ["absent.jsonl"]),
        ("50_pipeline", "model", "/no/such/folder"),
    ],
)
def test_a_wrong_parameter_is_refused_by_name_in_the_cell_that_makes_the_run(run_cells, corpus, notebook, name, value):
    with pytest.raises((ValueError, OSError), match=rf"^{name}: [^\n]+\Z"):
        run_cells(notebook, order=lambda cells: cells[:2], corpus=corpus, **{name: value})


def test_the_workloads_follow_their_parameters(gpt2):
    assert len({Prompt(gpt2, MANUAL[:3000], 16, 3).input(call) for call in range(6)}) == 3
    assert list(map(len, Batch(gpt2, "abc", 2, 50).input(0))) == [50, 50]
    assert list(map(len, Bulk(gpt2, "a" * 24, 100, 10).documents)) == [10, 10, 5]
    assert breakdown.novel(gpt2, None, "abc", 9).content == "abc\nabc\na"
    assert [tuple(map(len, passage)) for passage in generation.passages("a" * 1000, 1, 100)] == [(100, 512)]


def test_the_cut_length_reaches_the_rebuild_and_the_model_of_its_rule(run, host_stream):
    source = vocabularies.gpt2(run, cut_length=3)
    expected = source.ids(["hel", "lo ", "wor", "ld"])
    for provider in providers.Design(allocation="pool"), providers.ReleasedRule():
        assert provider.encode(provider.make(source), "hello world") == [id_ for ids in expected for id_ in ids]
    assert "every 3 bytes, not 2,048" in run.results().manifest["departures"][0]


def test_the_papers_values_are_no_departure(run):
    vocabularies.gpt2(run, cut_length=2048)
    assert "departures" not in run.results().manifest


@pytest.mark.parametrize("form", [list, np.array, lambda ids: np.array(ids, np.uint32), torch.tensor])
def test_a_readers_function_is_checked_in_every_benchmark(run, gpt2, oracle, form):
    suite, text = Suite(run, [providers.Tiktoken()]), MANUAL[:300]
    suite.add("mine", encode=lambda text: form(oracle.encode(text)))
    suite.add("short", encode=lambda text: form(oracle.encode(text)[:-1]))
    for benchmark, workload in [
        (latency.Latency, Prompt(gpt2, text, 16)),
        (first_input.ModelInput, Batch(gpt2, text, 3, 40)),
        (throughput.Throughput, Bulk(gpt2, text, 300, 100)),
    ]:
        assert set(suite.measure(benchmark, [workload], samples=1).samples["contender"]) == {style.TIKTOKEN, MINE}
    counts = suite.measure(parity.Parity, [Text(gpt2, text)], timed=False).checks
    assert counts["mismatches"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("ids", [[], [-1], [10**6], [1.5], [[1]], "text", None])
def test_what_is_not_a_list_of_tokens_never_reaches_the_model(run, gpt2, ids):
    suite = Suite(run, [providers.Tiktoken()])
    suite.add("mine", encode=lambda text: ids)
    checks = suite.measure(generation.PromptIds, [prompts := Text(gpt2, ("a",), kind="prompts")], timed=False).checks
    assert list(checks["contender"]) == [style.TIKTOKEN]
    assert "failed its check (it " in suite.reason(prompts, MINE)


def test_a_readers_prompts_share_no_batch_with_those_that_are_judged():
    def echo(padded, **_):
        batches.append(padded.tolist())
        return padded

    batches, config = [], SimpleNamespace(eos_token_id=0, n_positions=9)
    ids = {style.TIKTOKEN: [(1,), (2,)], MINE: [(1,), (3, 4)]}
    generation.generate(SimpleNamespace(config=config, device="cpu", generate=echo), ids, 1)
    assert batches == [[[1], [2]], [[3, 4]]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("notebook", "parameters", "tables"),
    [
        ("10_bpe_parity", {"characters": 900, "cut_length": 64}, {"parity"}),
        ("11_bpe_latency", {"lengths": [16, 64], "windows": 2}, {"samples"}),
        ("13_bpe_generation", {"prompts": 2, "new_tokens": 2, "prompt_characters": 40}, {"prompts", "scores"}),
        ("14_bpe_throughput", {"megabytes": 0.002, "document_characters": 500}, {"samples"}),
        ("15_bpe_vocabularies", {"vocabularies": ["r50k_base"], "length": 32}, {"parity", "latency"}),
        ("16_bpe_first_input", {"vocabularies": ["r50k_base"], "lengths": [16, 64], "texts": 2}, {"prompts", "batch"}),
    ],
)
def test_the_example_line_adds_rows_and_changes_no_finding(
    run_cells, corpus, oracle, monkeypatch, notebook, parameters, tables
):
    monkeypatch.setattr(timing, "_host_seconds", lambda call, arguments: call(*arguments) is None or 1.0)
    plain = run_cells(notebook, corpus=corpus, **parameters)
    joined = run_cells(notebook, with_the_example_line, corpus=corpus, my_encode=oracle.encode_ordinary, **parameters)
    assert {name for name, table in joined.tables.items() if MINE in set(table.get("contender", ()))} == tables
    assert not any(table.duplicated().any() for table in joined.tables.values())
    assert joined.manifest["findings"] == plain.manifest["findings"]


def test_a_part_of_a_character_is_shown_as_its_bytes(oracle):
    tokenizer = Tokenizer.from_tiktoken(oracle, "cpu")
    ids = [oracle.encode_single_token(part) for part in (b"\\", b"\xc3\xa9", b"\n", b"\xe4\xb8")]
    assert texts.spell(tokenizer, ids) == r"'\\é\n\xe4\xb8'"
    assert texts.spell(tokenizer, torch.tensor(ids), quoted=False) == "\\é\n\\xe4\\xb8"
    assert texts.spell(tokenizer, oracle.encode(r"\udce4")) == repr(r"\udce4")
