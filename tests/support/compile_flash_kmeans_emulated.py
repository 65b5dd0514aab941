"""Compiles the release's and flashlib's assignments as an H100 that emulates the card in the arguments gets them."""

import sys
from types import SimpleNamespace

import compile_only
import flashlib._hw
import torch

from kernelproof.gpu import card as cards
from kernelproof.studies.flash_kmeans.providers import FlashKMeans, Flashlib

architecture = int(sys.argv[1])
card, real = (
    compile_only.pretend(architecture),
    cards.Card("NVIDIA H100", (9, 0), 132, 227 << 10, 228 << 10, 85 * 10**9),
)
cards.card_of = lambda _: cards.emulate(real, f"sm_{architecture}")
properties = SimpleNamespace(name=real.name, shared_memory_per_block_optin=real.shared_limit)
torch.cuda.get_device_properties, torch.Tensor.is_cuda = lambda _: properties, True
flashlib._hw.device_tag, shared = lambda _: "H100", []
card.compile = lambda function, *given, grid, **options: shared.append(
    function.warmup(*given, grid=(1,), **options).metadata.shared
)

for provider in FlashKMeans(), Flashlib():
    provider.load(torch.device("cuda", 0))
    assert ("no tensor cores" in provider.departures[0]) == (architecture == 75), provider.departures
    assert ("untuned" in provider.departures[-1]) == (architecture == 75), provider.departures
    for k, d, dtype in (
        (8192, 128, torch.float16),
        (1024, 768, torch.float16),
        (8192, 512, torch.float16),
        (8192, 128, torch.float32),
    ):
        provider.assign(torch.zeros(1, 16_384, d, dtype=dtype), torch.zeros(1, k, d, dtype=dtype))()
assert provider.backend == "triton"
assert len(shared) == 8 and max(shared) <= card.shared_limit, shared
