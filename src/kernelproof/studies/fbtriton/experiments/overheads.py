"""Two costs around the kernels: the bounds check, and waiting for the GPU."""

from functools import partial
from typing import Any

import pandas as pd

from kernelproof.lab import Clock, Contender, Entries, Mismatch, Row, Unavailable
from kernelproof.studies.fbtriton.experiments.passes import Prepared, Step
from kernelproof.studies.fbtriton.providers import EmbeddingProvider

CHECK, LOOP = "bounds check", "step in a loop"
STEPS_IN_A_LOOP = 4


class BoundsCheck(Step):
    """The bounds check alone, in GPU time."""

    work = CHECK

    def check(self, provider: EmbeddingProvider, call: Prepared) -> Row:
        """A kernel that looked at nothing would be the fastest, so each must pass the batch and catch one bad index."""
        if not call.layer.check_bounds:
            raise Unavailable("has no bounds check of its own to time")
        row, (kernel, count) = super().check(provider, call), call.layer.check_bounds
        spoilt = self.batch.indices.clone()
        spoilt[-1] = max(self.workload.rows)
        for indices, is_bad in (self.batch.indices, False), (spoilt, True):
            count.zero_()
            kernel(given := indices.clone(), self.batch.offsets)
            # FBGEMM replaces a bad index with zero, and not every version also counts it.
            if (bool(count) or not given.equal(indices)) != is_bad:
                raise Mismatch(f"its bounds check {'missed a bad index' if is_bad else 'refused a good batch'}", row)
        return row

    def contender(self, provider: EmbeddingProvider, call: Prepared, clock: Clock | None = None) -> Contender:
        assert call.layer.check_bounds
        return call.timed(partial(call.layer.check_bounds.call, *self.batch[:2]), clock or "queued")


class StepInALoop(Step):
    """Seconds per step of several in a row, since a wait costs most when the host could be queueing the next."""

    work = LOOP

    def contender(self, provider: EmbeddingProvider, call: Prepared, clock: Clock | None = None) -> Contender:
        def loop() -> None:
            for _ in range(STEPS_IN_A_LOOP):
                call.step()

        return call.timed(loop, clock or "wall")

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        samples = super().time(entries, **options)
        return samples.assign(seconds=samples["seconds"] / STEPS_IN_A_LOOP)
