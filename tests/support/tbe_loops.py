"""Training loops as people write them, and a model in float64 from torch's own parts to hold them to."""

import torch
from tbe_oracles import assert_near, gaussian, random_bags
from torch.nn.utils import clip_grad_norm_

ROWS, WIDTH = [9, 5], 4


class Model(torch.nn.Module):
    def __init__(self, bags, device, dtype=torch.float32):
        super().__init__()
        self.bags, self.dense = bags, torch.nn.Linear(len(ROWS) * WIDTH, 1, device=device, dtype=dtype)
        with torch.no_grad():
            self.dense.weight.copy_(gaussian(1, len(ROWS) * WIDTH))
            self.dense.bias.zero_()

    def forward(self, indices, offsets, weights=None):
        return (self.dense(self.bags(indices, offsets, weights)).double() - 1).square().mean()


class TorchBags(torch.nn.ModuleList):
    def __init__(self, tables):
        copies = (table.to(torch.float64, copy=True) for table in tables)
        super().__init__(torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum") for table in copies)

    def forward(self, indices, offsets, weights=None):
        size, outputs = (len(offsets) - 1) // len(self), []
        for feature, bag in enumerate(self):
            bounds = offsets[feature * size : (feature + 1) * size + 1]
            own = slice(bounds[0], bounds[-1])
            outputs.append(
                bag(indices[own], bounds[:-1] - bounds[0], None if weights is None else weights[own].double())
            )
        return torch.cat(outputs, 1)


def exact_twin(tables, rule, lr=0.1, eps=0.1):
    """The model with `nn.EmbeddingBag`, and one torch optimizer for its tables and another for the rest."""
    model = Model(TorchBags(tables), tables[0].device, torch.float64)
    kind = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}[rule]
    of_tables = kind(model.bags.parameters(), lr=lr, **({} if rule == "sgd" else {"eps": eps}))
    return model, [torch.optim.SGD(model.dense.parameters(), lr=0.05), of_tables]


def assert_alike(model, twin, slack=2e-5):
    for found, exact in zip([*model.bags.tables(), *model.dense.parameters()], twin.parameters(), strict=True):
        assert_near(found, exact, slack)


def batch(seed, device="cpu", weighted=False):
    """Every row is looked up, so that torch's dense Adam follows the same rule as ours."""
    for attempt in range(100):
        bags = random_bags(ROWS, 4, 6, weighted, skew=1, seed=100 * seed + attempt)
        if [len(part.unique()) for part in bags.indices.tensor_split([bags.offsets[4]])] == ROWS:
            return bags.to(device)
    raise AssertionError("no batch has every row")


def train(
    model, optimizers, steps=3, micro_batches=1, clip=None, norm_type=2, scaler=None, schedule=None, zero_grad=None,
    batches=batch,
):  # fmt: skip
    """Returns the norms that clipping saw."""
    device, norms = next(model.parameters()).device, []
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    schedulers = [schedule(optimizer) for optimizer in optimizers] if schedule else []
    for step in range(steps):
        for micro in range(micro_batches):
            scaler.scale(model(*batches(10 * step + micro, device)) / micro_batches).backward()
        if clip:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(model.parameters(), clip, norm_type).double())
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
        if zero_grad:
            zero_grad(model)
        for optimizer in () if zero_grad else optimizers:
            optimizer.zero_grad()
    return norms
