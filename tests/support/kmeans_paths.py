"""Sends k-means down the path of another architecture, on the host build or on any card that has what it needs."""

import pytest
from card_limits import CARDS

from kernelproof.gpu import streams

# WGMMA; mma.sync with cp.async and little float64; the same without cp.async; Triton.
ARCHITECTURES = {"sm_90": 90, "sm_89": 89, "sm_75": 75, "sm_100": 100}


def act_as(name, device, monkeypatch):
    architecture, stream = ARCHITECTURES[name], streams.current_stream(device)
    limits = CARDS[architecture]
    if limits.shared_per_block > stream.shared_limit or (architecture == 90 and stream.capability != (9, 0)):
        pytest.skip(f"this card cannot act as {name}")
    monkeypatch.setattr(stream, "capability", divmod(architecture, 10))
    monkeypatch.setattr(stream, "shared_limit", limits.shared_per_block)
    monkeypatch.setattr(stream, "shared_per_multiprocessor", limits.shared_per_multiprocessor)
    monkeypatch.setattr(stream, "slow_float64", limits.slow_float64)
