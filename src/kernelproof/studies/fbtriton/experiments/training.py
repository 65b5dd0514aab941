"""A small model that predicts the next token from bags of the tokens and bigrams before it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kernelproof.lab import Clock, Contender, Row
from kernelproof.lab.bench.tidy import has
from kernelproof.lab.style import FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import batches
from kernelproof.studies.fbtriton.experiments.passes import Prepared, Step
from kernelproof.studies.fbtriton.findings import baseline
from kernelproof.studies.fbtriton.providers import EmbeddingProvider
from kernelproof.studies.fbtriton.workloads import Bags

CLASSES = 1024  # the commonest tokens, and one class for all the others
FIRST_SCALE = 0.05  # of the tables' first values
LARGEST_GAP = 0.01  # between our loss and the peer's, at any step
FROZEN = "tables frozen"


class Minibatch(NamedTuple):
    batch: batches.Batch
    labels: Tensor


class Model:
    """An embedding layer, which updates itself in backward, under a linear classifier that Adam trains."""

    def __init__(self, workload: Bags, device: torch.device) -> None:
        self.head = torch.zeros(CLASSES, sum(workload.widths), device=device, requires_grad=True)
        self.bias = torch.zeros(CLASSES, device=device, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.head, self.bias], lr=0.005, fused=True)

    def step(self, forward: Callable[[], Tensor], labels: Tensor) -> Tensor:
        """The mean loss before the update. The sum is what is minimised: torch's fp16 gradients would underflow."""
        logits = torch.nn.functional.linear(forward(), self.head, self.bias)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach() / len(labels)


def minibatches(workload: Bags, tokens: Tensor, steps: int, seed: int) -> list[Minibatch]:
    """Places in the text, shuffled. None comes twice until all have come."""
    commonest = tokens.bincount(minlength=CLASSES).argsort(descending=True, stable=True)
    classes = commonest.argsort().clamp(max=CLASSES - 1)[tokens]
    generator = torch.Generator(tokens.device).manual_seed(seed)
    order = torch.randperm(len(tokens), generator=generator, device=tokens.device)
    places = order[torch.arange(steps * workload.batch, device=tokens.device) % len(tokens)]
    return [Minibatch(batches.windows(workload, tokens, ends), classes[ends]) for ends in places.split(workload.batch)]


class Training(Step):
    """Trains from the same start on `data`, and then times a step of the whole model on the wall clock.

    The row of checks has each step's `loss`. With `frozen`, only the classifier learns.
    """

    work = "model step"

    def __init__(
        self,
        workload: Bags,
        device: torch.device,
        seed: int,
        tokens: Tensor,
        data: list[Minibatch],
        frozen: bool = False,
    ) -> None:
        super().__init__(workload, device, seed, tokens)
        self.data, self.frozen = data, frozen
        self.last_step: dict[str, Callable[[], Tensor]] = {}  # by provider

    def check(self, provider: EmbeddingProvider, call: Prepared) -> Row:
        row, model = super().check(provider, call), Model(self.workload, self.device)
        call.layer.restart(self.start * FIRST_SCALE)
        forwards = [provider.bind(call.layer, batch) for batch, _ in self.data]
        if self.frozen:
            forwards = list(map(torch.no_grad(), forwards))
        steps = [partial(model.step, forward, labels) for forward, (_, labels) in zip(forwards, self.data, strict=True)]
        self.last_step[provider.name] = steps[-1]
        return {**row, "loss": torch.stack([step() for step in steps]).tolist()}

    def contender(self, provider: EmbeddingProvider, call: Prepared, clock: Clock | None = None) -> Contender:
        return call.timed(self.last_step[provider.name], clock or "wall")


def loss_curves(checks: pd.DataFrame) -> pd.DataFrame:
    """A row for each provider and step, from `Training`'s checks."""
    trained = checks[["contender", "loss"]].dropna().to_numpy()
    rows = [(name, step, loss) for name, losses in trained for step, loss in enumerate(losses)]
    return pd.DataFrame(rows, columns=["contender", "step", "loss"])


def gaps(curves: pd.DataFrame) -> pd.DataFrame:
    """Each curve's end, and its greatest distance from the peer's. Raises if ours is too far."""
    losses, peer = curves.pivot(index="step", columns="contender", values="loss"), peer_of(curves)
    worst = (losses.div(losses[peer], axis=0) - 1).abs().max(skipna=False)
    for name, gap in worst.items():
        if name.startswith(OURS) and not gap <= LARGEST_GAP:
            raise AssertionError(f"{name}'s loss is up to {gap:.2%} from {peer}'s")
    table = {"first loss": losses.iloc[0], "last loss": losses.iloc[-1], f"gap from {peer}": worst.map("{:.1e}".format)}
    return pd.DataFrame(table).loc[curves["contender"].unique()].reset_index()


def peer_of(curves: pd.DataFrame) -> str:
    return FBGEMM_CPU if has(curves, FBGEMM_CPU) else baseline(curves)
