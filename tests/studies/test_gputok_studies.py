import pandas as pd
import pytest
from samples import END, MANUAL

from kernelproof.lab import style
from kernelproof.studies.gputok import breakdown, generation, parity, workloads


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
