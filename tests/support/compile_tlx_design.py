"""Compiles steps 3 and 4 of Meta's design for Hopper, and fails on code that would be slow or would race.

The arguments are the type, then the places in the tables of the settings to try.
"""

import contextlib
import io
import re
import sys

import compile_only
import torch
import triton

from kernelproof.studies.tlx import design

dtype, choices = getattr(torch, sys.argv[1]), [int(choice) for choice in sys.argv[2:]]
card = compile_only.pretend(90)
design.persistent_obstacle = lambda cand: None
triton.knobs.compilation.always_compile = True  # a cached kernel comes without the assembler's log
triton.knobs.nvidia.dump_ptxas_log = True


def call(step, settings, users, candidates, skipped=0):
    shapes = (433, 1184), (433, 872), (users, 1184, 256), (candidates, 872, 256)
    cand_to_user = torch.zeros(skipped + candidates, dtype=torch.int32)[skipped:]
    step(*(torch.zeros(shape, dtype=dtype) for shape in shapes), cand_to_user, settings)


def checked_ptx(step, settings):
    card.compiled.clear()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call(step, settings, 2, 3)
        call(step, settings, 1, 1)
        call(step, settings, 1, 16, skipped=1)
    log = printed.getvalue()
    assert log.count("Compiling entry function") == 1, f"{settings} is compiled again for another batch"
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log, f"{settings}: {log}"
    (kernel,) = card.compiled.values()
    ptx = kernel.asm["ptx"]
    assert "wgmma.wait_group.sync.aligned 1" in ptx, f"{settings} waits for each product"
    assert re.search(r"ld\.global\S*\.v4", ptx) and "st.global.v4" in ptx, settings
    assert not re.search(r"(ld|st)\.global\S*\.b16", ptx), settings
    return ptx


for choice in choices:
    checked_ptx(design.fused, design.FUSED_SETTINGS[choice])
    ptx = checked_ptx(design.persistent, design.PERSISTENT_SETTINGS[choice])

    # One thread signals for its whole warpgroup, which must have met since it last did anything.
    events = re.findall(r"bar\.sync|wgmma\.wait|try_wait|st\.global|mbarrier\.arrive\.shared|release|acquire", ptx)
    signals = [place for place, event in enumerate(events) if event in ("mbarrier.arrive.shared", "release")]
    assert len(signals) >= 8 and all(events[place - 1] == "bar.sync" for place in signals), events
    polls = [place for place, event in enumerate(events) if event == "acquire"]
    assert len(polls) >= 2 and all(events[place + 1] == "bar.sync" for place in polls), events
