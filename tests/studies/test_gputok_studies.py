import pandas as pd
import pytest
from samples import END, MANUAL

from kernelproof.lab import Run, style
from kernelproof.studies.gputok import (
    breakdown,
    by_vocabulary,
    first_input,
    generation,
    parity,
    vocabularies,
    workloads,
)
from kernelproof.studies.gputok.contenders import Entry


def test_windows_have_the_length_asked_for(oracle):
    windows = workloads.windows(MANUAL[:20_000], oracle, [256, 10_000])
    for length, window in windows.items():
        assert all(abs(len(oracle.encode(window(call))) - length) <= 2 for call in range(16))
    assert len({windows[256](call) for call in range(32)}) == 16
    assert windows[256](0) is not windows[256](0)


def test_what_a_contender_cannot_take_is_removed():
    assert workloads.usable_by_all(f"a{END}b") == "a\nb"
    assert workloads.usable_by_all(" " * 10**6 + "x") == " " * (workloads.LONGEST_PIECE + 1) + "x"
    with pytest.raises(ValueError, match=r"multilingual: .* end-of-text"):
        workloads.usable_by_all(END, "multilingual")


def test_mismatches_are_counted_by_place(vocabulary, oracle):
    expected = oracle.encode("hello big world")
    assert parity.mismatches(expected, expected, vocabulary) == 0
    assert parity.mismatches(oracle.encode("hel") + oracle.encode("lo big world"), expected, vocabulary) == 2
    assert parity.mismatches(expected[:-1], expected, vocabulary) == 1


def test_similarity():
    assert generation.similarity("A b", "a B") == (1, 1, 1)
    assert generation.similarity("", "abc") == (0, 0, 0)
    assert generation.similarity("ab cd", "ab") == pytest.approx((1 / 2, 2 / 5, 4 / 7))


def test_the_score_that_moves_most_decides():
    base = [(style.TIKTOKEN, prompt, 0.5, 0.5, 0.5) for prompt in range(4)]
    other = [("other", prompt, 0.51, 0.5, 0.5 if prompt else 0.3) for prompt in range(4)]
    scores = pd.DataFrame(base + other, columns=["contender", "prompt", *generation.SCORES])
    assert generation.largest_difference(scores, "other").value == pytest.approx(-0.05)


def test_passages_fall_back_to_any_cut():
    prompt, truth = generation.passages("short line\n" * 200, 5)[0]
    assert (len(prompt), len(truth)) == (384, 200)
    with pytest.raises(ValueError, match="584 characters"):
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


@pytest.mark.thorough
def test_each_second_start_is_given_to_its_vocabulary(project, rank_files):
    run = Run("16_bpe_first_input", device="cpu")
    fields = by_vocabulary.load_fields(run, vocabularies.available(run, [vocabularies.R50K, "p50k_base"], [], None))
    starts = first_input.second_start(run, fields, samples=2)
    assert starts["vocabulary"].tolist() == [vocabularies.R50K] * 2 + ["p50k_base"] * 2
    assert starts["call"].tolist() == ["from_pretrained"] * 2 + ["from_tiktoken"] * 2
    assert (starts["seconds"] > 0).all()
    assert first_input.second_start(run, fields[1], samples=1)["vocabulary"].tolist() == ["p50k_base"]


def test_wrong_ids_are_counted_for_a_peer_and_fatal_for_ours(project, shown):
    run = Run("15_bpe_vocabularies", device="cpu")
    field = by_vocabulary.Field(run, vocabularies.find(vocabularies.R50K))
    field.entries["other"] = Entry(lambda: None, lambda _, text: [64])
    assert by_vocabulary.parity(field, {"kind": ["a", "b", "c"]}).set_index("contender")["wrong"]["other"] == 2
    rates = by_vocabulary.resident(run, field, "kind", "Some text.", size=100)
    assert set(rates["bytes"]) == {99}
    field.source.ids = lambda texts: [[64] * len(text) for text in texts]
    for check in (
        lambda: by_vocabulary.parity(field, {"kind": ["b"]}),
        lambda: first_input.batch(run, field, "b", 2),
    ):
        with pytest.raises(AssertionError, match="kernelproof with r50k_base"):
            check()
