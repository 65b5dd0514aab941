"""A sharded forward: a handshake, an all-to-all of lookups to their holders, pooling, and an all-to-all of the sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.tbe.batch import Batch, check_limits, raise_bounds_error
from kernelproof.tbe.module import TableBatchedEmbeddingBag
from kernelproof.tbe.sharded.autograd import Output, tie_weights
from kernelproof.tbe.sharded.exchange import Exchange, Share
from kernelproof.tbe.sharded.handshake import PAYLOAD_SIZE, Handshake
from kernelproof.tbe.sharded.routing import Outgoing, Router, make_monotonic
from kernelproof.tbe.training.autograd import is_reached


@dataclass(eq=False)
class ShardedLookup:
    handshake: Handshake
    router: Router
    local: TableBatchedEmbeddingBag  # gets only good lookups, and so never waits to check them
    output_dtype: torch.dtype
    bounds_check: str
    divisor: int  # of the tables' gradients
    forwards: int = 0

    def forward(self, validate: Callable[[], Batch]) -> torch.Tensor:
        batch, outgoing, shares = self._announce(validate)
        ranks = self.handshake.ranks
        own = shares[ranks.rank]
        if self.bounds_check == "raise" and any(share.skipped or not share.monotonic for share in shares):
            with ranks.together():
                if own.skipped or not own.monotonic:
                    raise_bounds_error(self.router.placement.layout, batch)
        out, errors = self._look_up(batch, outgoing, shares), own.skipped
        if any(share.bags and not share.monotonic for share in shares):
            malformed = bool(own.bags and not own.monotonic)
            untrained, more_errors = self._pool_malformed(batch, malformed)
            if malformed:
                out, errors = out + untrained, more_errors
        if errors:
            self.local.bad_lookups.add_(errors)
            self.local._engine.warn_of_bounds_errors("ShardedEmbeddingBag")
        return out

    def _announce(self, validate: Callable[[], Batch]) -> tuple[Batch, Outgoing, list[Share]]:
        try:
            batch = validate()
            outgoing, weights = self.router.sort(batch), batch.weights
        except Exception as error:
            self.handshake.fail(error)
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
        told = self.handshake.perform("forward", settings, known, outgoing.monotonic.long()[None], outgoing.counts)
        shares = [Share._make([*numbers[:PAYLOAD_SIZE], numbers[PAYLOAD_SIZE:]]) for numbers in told]
        bags = sum(share.bags for share in shares)
        for holder, layout in enumerate(self.router.placement.local_layouts):  # all of them, so that all ranks raise
            check_limits(layout, sum(share.counts[holder] for share in shares), bags)
        return batch, outgoing, shares

    def _look_up(self, batch: Batch, outgoing: Outgoing, shares: list[Share]) -> torch.Tensor:
        self.forwards += 1
        exchange = Exchange(self.handshake.ranks, self.router, shares, self.output_dtype)
        (rows, offsets, weights, _), paths = exchange.send_lookups(outgoing, batch.weights)
        weights_node = version = None
        if weights is not None and any(share.wants_weight_gradient for share in shares):
            weights = tie_weights(exchange, paths, weights, batch.weights, self.divisor)
            weights_node, version = weights.grad_fn, self.local._engine.version()
        held = self.local(rows, offsets, weights)
        step_node = held.grad_fn.next_functions[-1][0] if held.requires_grad and self.local.anchor is not None else None
        handshake = partial(self._handshake_in_backward, self.forwards, step_node, weights_node, version)
        return Output.apply(exchange, paths, held, self.divisor, handshake)

    def _handshake_in_backward(self, forward: int, step_node: Any, weights_node: Any, version: int | None) -> None:
        try:
            if version is not None:
                self.local._engine.require_version(version)
        except RuntimeError as error:
            self.handshake.fail(error)
        settings = {
            "which forward the gradient belongs to": forward,
            "whether backward steps the tables": step_node is not None and is_reached(step_node),
            "whether backward reaches per_sample_weights": weights_node is not None and is_reached(weights_node),
            "lr": self.local.lr,
        }
        self.handshake.perform("backward", settings)

    @torch.no_grad()
    def _pool_malformed(self, batch: Batch, malformed: bool) -> tuple[torch.Tensor, int]:
        """Batches whose offsets do not rise give no gradient, so they get a round of their own. Also counts errors."""
        errors = 0

        def validate() -> Batch:
            nonlocal errors
            if not malformed:
                return Batch(batch.indices[:0], batch.offsets.new_zeros(1), None, 0)
            repaired, errors = make_monotonic(self.router.placement.layout, batch)
            return repaired

        repaired, outgoing, shares = self._announce(validate)
        bad_indices = int(outgoing.lengths.sum() - outgoing.counts.sum())
        return self._look_up(repaired, outgoing, shares), errors + bad_indices
