"""Sets a sharded module beside the unsharded one. Every rank can make every rank's batch, and so check its part."""

import traceback

import pytest
import torch
from real_ranks import results
from tbe_oracles import Bags, Oracle, assert_near, assert_same, gaussian, offsets_of, random_bags

from kernelproof.tbe import ShardedEmbeddingBag, TableBatchedEmbeddingBag

ON_GPU = [
    pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
    pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
]
TABLES = [(23, 8), (2, 3), (10, 8), (1, 5)]
SHARDED_ONLY = ("sharding", "average_gradients")


def on_ranks(size, work, *arguments, **options):
    """As `results`, with the place of a failure in its message."""

    def traced(group, *arguments):
        try:
            return work(group, *arguments)
        except (Exception, pytest.fail.Exception):
            raise AssertionError(traceback.format_exc()) from None

    return results(size, traced, *arguments, **options)


def sharded(tables=TABLES, **options):
    """Its large eps keeps a step well conditioned where a gradient nearly cancels."""
    return ShardedEmbeddingBag(tables, **{"lr": 0.1, "eps": 0.1, "seed": 0, "device": "cpu", **options})


def own_state(module):
    return [[shard.weights.clone(), *map(torch.clone, shard.optimizer_state.values())] for shard in module.shards()]


def concatenate(batches, features):
    """One batch of all the samples, and for each of its lookups the place in the batches laid end to end."""
    bags, first = [[] for _ in range(features)], 0
    for batch in batches:
        bounds, size = (batch.offsets + first).tolist(), (len(batch.offsets) - 1) // features
        for bag in range(features * size):
            bags[bag // size].append(range(bounds[bag], bounds[bag + 1]))
        first += len(batch.indices)
    bags = [bag for feature in bags for bag in feature]
    places = torch.tensor([place for bag in bags for place in bag], dtype=torch.int64)
    indices = torch.cat([batch.indices.long() for batch in batches])[places]
    return Bags(indices, offsets_of(torch.tensor([len(bag) for bag in bags], dtype=torch.int64))), places


class Trio:
    """A sharded module, the unsharded one and float64 torch, all starting from the unsharded one's tables."""

    def __init__(self, group, tables=TABLES, **options):
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        options = {"lr": 0.1, "eps": 0.1, "seed": 3, "device": "cpu", **options}
        self.module = sharded(tables, process_group=group, **options)
        self.whole = TableBatchedEmbeddingBag(tables, **{k: v for k, v in options.items() if k not in SHARDED_ONLY})
        self.module.load_state_dict(self.whole.state_dict())
        self.oracle = Oracle([table.cpu() for table in self.whole.tables()], **options)
        self.rows = [tables[table][0] for table in self.oracle.features]
        self.device, self.divisor = options["device"], self.size if options.get("average_gradients") else 1

    def batches(self, sizes=(5, 0, 3), seed=0, weighted=False):
        """One for each rank."""
        types = [torch.int64, torch.int32]
        return [
            random_bags(self.rows, size, 2, weighted, skew=1, seed=10 * seed + rank, dtype=types[rank % 2])
            for rank, size in enumerate(sizes[: self.size])
        ]

    def check_step(self, *forwards, weighing=(0, 1, 2), call=None):
        """Each forward has a batch for each rank. The weights of the ranks in `weighing` want a gradient."""
        found, expected, losses = [], [], 0
        for number, batches in enumerate(forwards):
            indices, offsets, weights = batches[self.rank].to(self.device)
            weights = None if weights is None else weights.clone().requires_grad_(self.rank in weighing)
            out = (call or self.module)(indices, offsets, weights)
            assert out.device.type == self.device
            references = [self._reference(layer, batches) for layer in (self.whole, self.oracle)]
            # Sixteenths, which every type of output holds exactly.
            grad = (gaussian(*references[0][0].shape, seed=number) * 16).round() / 16
            _, _, samples, lookups = references[0]
            losses += (out * grad[samples].to(out)).sum()
            losses += sum((whole * grad.to(whole)).sum().to(out.device) for whole, *_ in references) / self.divisor
            assert out.dtype == references[0][0].dtype
            found.append((out, weights))
            expected.append([(whole[samples], all_weights, lookups) for whole, all_weights, *_ in references])
        losses.backward()
        for (out, weights), references in zip(found, expected, strict=True):
            for whole, all_weights, lookups in references:
                assert_near(out, whole.double())
                if weights is not None and weights.requires_grad:
                    assert_near(weights.grad, all_weights.grad[lookups].double() * self.divisor)
        if self.oracle.optimizer is not None:
            self.oracle.step()
            self.check_tables()

    def check_tables(self):
        """Then all three take the unsharded module's rounding over, so that it does not build up."""
        for shard in self.module.shards():
            rows = slice(shard.rows.start, shard.rows.stop)
            assert_near(shard.weights, self.whole.tables()[shard.table][rows])
            assert_near(shard.weights, self.oracle.tables[shard.table][rows])
            assert list(shard.optimizer_state) == list(self.oracle.states[shard.table])
            for name, state in shard.optimizer_state.items():
                assert_near(state, self.whole.optimizer_state()[shard.table][name][rows])
                assert_near(state, self.oracle.states[shard.table][name][rows])
        assert_same(self.module.state_dict()["state.steps"], self.whole.state_dict()["state.steps"])
        self.oracle.check(self.whole)
        for shard in self.module.shards():
            shard.weights.copy_(self.whole.tables()[shard.table][shard.rows.start : shard.rows.stop])

    def _reference(self, layer, batches):
        """The whole output, all ranks' weights end to end, and which outputs and weights are this rank's."""
        (indices, offsets, _), places = concatenate(batches, len(self.rows))
        weights = None
        if any(batch.weights is not None for batch in batches):
            parts = [torch.ones(len(i)) if w is None else w for i, _, w in batches]
            weights = torch.cat(parts).requires_grad_()
        out = layer(indices, offsets, None if weights is None else weights[places])
        lookups = self._span([len(batch.indices) for batch in batches])
        if self.oracle.pooling == "none":
            return out, weights, places.argsort()[lookups], lookups
        return out, weights, self._span([(len(batch.offsets) - 1) // len(self.rows) for batch in batches]), lookups

    def _span(self, counts):
        return slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))
