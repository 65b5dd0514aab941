"""A sharded forward from end to end: the ranks meet, send lookups to their holders, pool them, and send sums back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.tbe.batch import Batch, check_limits, raise_first_fault
from kernelproof.tbe.module import TableBatchedEmbeddingBag
from kernelproof.tbe.sharded.autograd import Output, tie_weights
from kernelproof.tbe.sharded.exchange import Exchange, Share
from kernelproof.tbe.sharded.handshake import SPARE_NUMBERS, Meeting
from kernelproof.tbe.sharded.routing import Outgoing, Router, untangle
from kernelproof.tbe.training.autograd import is_reached


@dataclass(eq=False)
class ShardedLookup:
    meeting: Meeting
    router: Router
    local: TableBatchedEmbeddingBag  # gets only good lookups, and so never waits to check them
    output_dtype: torch.dtype
    bounds_check: str
    divisor: int  # of the tables' gradients
    forwards: int = 0

    def forward(self, accept: Callable[[], Batch]) -> torch.Tensor:
        batch, outgoing, shares = self._announce(accept)
        ranks = self.meeting.ranks
        own = shares[ranks.rank]
        if self.bounds_check == "raise" and any(share.skipped or not share.rising for share in shares):
            with ranks.together():
                if own.skipped or not own.rising:
                    raise_first_fault(self.router.placement.layout, batch)
        out, faults = self._look_up(batch, outgoing, shares), own.skipped
        if any(share.bags and not share.rising for share in shares):
            tangled = bool(own.bags and not own.rising)
            untrained, more_faults = self._pool_tangled(batch, tangled)
            if tangled:
                out, faults = out + untrained, more_faults
        if faults:
            self.local.bad_lookups.add_(faults)
            self.local._engine.warn_of_faults("ShardedEmbeddingBag")
        return out

    def _announce(self, accept: Callable[[], Batch]) -> tuple[Batch, Outgoing, list[Share]]:
        try:
            batch = accept()
            outgoing, weights = self.router.sort(batch), batch.weights
        except Exception as error:
            self.meeting.fail(error)
        weighted, learning = weights is not None, torch.is_grad_enabled()
        wanted = learning and weights is not None and weights.requires_grad
        known = torch.tensor([outgoing.lengths.shape[1], len(batch.indices), weighted, wanted], device="cpu")
        settings = {
            "whether gradients are enabled": learning,
            "whether the tables are frozen": not any(part.requires_grad for part in self.local.parameters()),
            "lr": self.local.lr,
            "step_in_backward": self.local.step_in_backward,
            "bounds_check": self.bounds_check,
            "dtype": self.local.weights.tensors()[0].dtype,
        }
        told = self.meeting.hold("forward", settings, known, outgoing.rising.long()[None], outgoing.counts)
        shares = [Share._make([*numbers[:SPARE_NUMBERS], numbers[SPARE_NUMBERS:]]) for numbers in told]
        bags = sum(share.bags for share in shares)
        for holder, layout in enumerate(self.router.placement.local_layouts):  # all of them, so that all ranks raise
            check_limits(layout, sum(share.counts[holder] for share in shares), bags)
        return batch, outgoing, shares

    def _look_up(self, batch: Batch, outgoing: Outgoing, shares: list[Share]) -> torch.Tensor:
        self.forwards += 1
        exchange = Exchange(self.meeting.ranks, self.router, shares, self.output_dtype)
        (rows, offsets, weights, _), paths = exchange.send_lookups(outgoing, batch.weights)
        weights_node = version = None
        if weights is not None and any(share.wants_weight_gradient for share in shares):
            weights = tie_weights(exchange, paths, weights, batch.weights, self.divisor)
            weights_node, version = weights.grad_fn, self.local._engine.version()
        held = self.local(rows, offsets, weights)
        step_node = held.grad_fn.next_functions[-1][0] if held.requires_grad and self.local.anchor is not None else None
        meet = partial(self._meet_in_backward, self.forwards, step_node, weights_node, version)
        return Output.apply(exchange, paths, held, self.divisor, meet)

    def _meet_in_backward(self, forward: int, step_node: Any, weights_node: Any, version: int | None) -> None:
        try:
            if version is not None:
                self.local._engine.require_version(version)
        except RuntimeError as error:
            self.meeting.fail(error)
        settings = {
            "which forward the gradient belongs to": forward,
            "whether backward steps the tables": step_node is not None and is_reached(step_node),
            "whether backward reaches per_sample_weights": weights_node is not None and is_reached(weights_node),
            "lr": self.local.lr,
        }
        self.meeting.hold("backward", settings)

    @torch.no_grad()
    def _pool_tangled(self, batch: Batch, tangled: bool) -> tuple[torch.Tensor, int]:
        """Batches whose offsets do not rise give no gradient, so they get a round of their own. Also counts faults."""
        faults = 0

        def accept() -> Batch:
            nonlocal faults
            if not tangled:
                return Batch(batch.indices[:0], batch.offsets.new_zeros(1), None, 0)
            untangled, faults = untangle(self.router.placement.layout, batch)
            return untangled

        untangled, outgoing, shares = self._announce(accept)
        bad_indices = int(outgoing.lengths.sum() - outgoing.counts.sum())
        return self._look_up(untangled, outgoing, shares), faults + bad_indices
