import math

import pytest

from kernelproof.lab import Estimate
from kernelproof.lab.claims.register import load_register


@pytest.mark.parametrize(
    ("claim", "measured", "verdict"),
    [
        ("parity", 0, "holds"),
        ("parity", 1, "fails"),
        ("speedup_tiktoken", 1.37, "holds"),
        ("speedup_tiktoken", 1.35, "weaker"),
        ("speedup_tiktoken", 1.0, "fails"),
        ("speedup_tiktoken", (1.4, 1.3, 1.5), "holds (borderline)"),
        ("speedup_tiktoken", (0.99, 0.9, 1.1), "fails (borderline)"),
        ("kernel_gain", 1.073, "holds"),
        ("kernel_gain", 1.07, "weaker"),
        ("kernel_gain", 0.95, "fails"),  # above 80% of 1.09, yet slower
        ("allocation_share", 0.95, "holds"),
        ("allocation_share", 0.57, "holds"),
        ("allocation_share", 0.55, "weaker"),
        ("allocation_share", 0.1, "fails"),
        ("generation", 0, "holds"),
        ("generation", 0.01, "fails"),
        ("generation", -0.05, "fails"),
        ("generation", (0.06, -0.03, 0.17), "fails (borderline)"),  # both ends fail, but no difference is possible too
        ("generation", (-0.06, -0.17, -0.03), "fails"),
        ("break_even", (256, 0, 256), "holds"),
        ("break_even", 2400, "holds"),
        ("break_even", 2600, "weaker"),
        ("break_even", (9e4, 7e4, math.inf), "weaker (borderline)"),
        ("break_even", math.inf, "fails"),
    ],
)
def test_verdicts(project, claim, measured, verdict):
    assert load_register(project.claims).claims[f"gputok.{claim}"].verdict(Estimate.of(measured)) == verdict


@pytest.mark.parametrize(
    ("claim", "measured", "text"),
    [
        ("speedup_hf", (7.61, 7.2, 8.04), "7.61× [7.2×, 8.04×]"),
        ("kernel_gain", 0.98, "-2.0%"),
        ("break_even", (256, 0, 256), "≤ 256 tokens"),
        ("break_even", math.inf, "never"),
        ("parity", 1234, "1,234 mismatches"),
    ],
)
def test_measurements_are_shown_in_the_claims_terms(project, claim, measured, text):
    assert load_register(project.claims).claims[f"gputok.{claim}"].show(Estimate.of(measured)) == text


@pytest.mark.parametrize(("rate", "verdict"), [(5, "holds"), (62, "holds"), (63, "weaker"), (251, "fails")])
def test_a_claim_that_something_is_slow(project, rate, verdict):
    assert load_register(project.claims).claims["flash_kmeans.atomic_even"].verdict(Estimate.of(rate)) == verdict


def test_nan_gets_no_verdict():
    with pytest.raises(ValueError, match="nan"):
        Estimate.of(math.nan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('rule = "gain"', 'rule = "gian"', "gputok.kernel_gain: rule must be one of"),
        ("published = 7.6", "publishd = 7.6", "gputok.speedup_hf: .*publishd"),
        ("published = 7.6", 'published = "7.6"', "must be a number"),
        ('by = ["tokens"]', 'by = "tokens"', "bpe.every_length: by must be a list"),
        ('by = ["tokens"]', "by = [1]", "bpe.every_length: by, exclude and rename must hold text"),
        ('of = "peak_bytes"', 'of = "wrong"', "bpe.corpus_memory: of must name a column of seconds"),
        ('per = "bytes"', 'pre = "bytes"', "bpe.list_of_str: .*pre"),
        ("published = 7.6", "published 7.6", "claims.toml: .*line"),
    ],
)
def test_mistakes_in_the_register_are_named(project, old, new, message):
    project.claims.write_text(project.claims.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=message):
        load_register(project.claims)
