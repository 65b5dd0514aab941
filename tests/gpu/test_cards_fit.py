"""The launchers that use Triton fit every card, and compile once for any size. That needs no driver."""

import pytest
from marks import on_every_card
from triton_scripts import check_compile_script


@pytest.mark.parametrize(
    ("architecture", "case"),
    on_every_card(
        "128,float16",
        "768,float16",
        "3,float32,cosine 96,bfloat16 127,float64 128,float32,cosine",
        "129,uint8 450,bfloat16,cosine 768,float64 4096,float32",
        in_ci=[(75, "128,float16"), (120, "768,float16")],
    ),
)
def test_k_means(architecture, case):
    check_compile_script("compile_kmeans.py", architecture, *case.split())


@pytest.mark.parametrize(
    ("architecture", "cases"),
    on_every_card(
        "128,float16,float32",
        "3,float32,float64 768,bfloat16,float64 96,uint8,float64 4096,float64,float64",
        in_ci=[(75, "128,float16,float32")],
    ),
)
def test_nearest(architecture, cases):
    check_compile_script("compile_nearest.py", architecture, *cases.split())


@pytest.mark.parametrize(
    ("architecture", "cases"),
    on_every_card("usual", "narrow", "unpooled extremes mixed", in_ci=[(75, "narrow"), (120, "usual")]),
)
def test_embeddings(architecture, cases):
    check_compile_script("compile_tbe.py", architecture, *cases.split())


@pytest.mark.parametrize(
    ("architecture", "case"),
    on_every_card("usual", "odd", "fp32", "narrow", "tiles", in_ci=[(75, "usual"), (120, "odd")]),
)
def test_linear_compression(architecture, case):
    check_compile_script("compile_lce.py", architecture, case)


@pytest.mark.parametrize(("architecture", "case"), on_every_card("128 unweighted bf16 fp32", "1024 weighted"))
def test_fbtriton_s_design(architecture, case):
    check_compile_script("compile_fbtriton_design.py", architecture, *case.split())
