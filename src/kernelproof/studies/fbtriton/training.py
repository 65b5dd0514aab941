"""A small model that predicts the next token from bags of the tokens and bigrams before it."""

from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from kernelproof.lab import Results, milliseconds, style
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.claims.register import number
from kernelproof.lab.style import FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import batches, figures
from kernelproof.studies.fbtriton.layers import Forward
from kernelproof.studies.fbtriton.lineup import DESIGN, OURS_DEFAULTS, PEERS, Lineup
from kernelproof.studies.fbtriton.trial import Entrant, Trial
from kernelproof.studies.fbtriton.workloads import Workload

CONTENDERS = (OURS, OURS_DEFAULTS, DESIGN, *PEERS)
MODEL_STEP = "model step"
CLASSES = 1024  # the commonest tokens, and one class for all the others
FIRST_SCALE = 0.05  # of the tables' first values
LARGEST_GAP = 0.01  # between our loss and the peer's, at any step
FROZEN = "tables frozen"


class Lesson(NamedTuple):
    batch: batches.Batch
    answers: Tensor


class Model:
    """An embedding layer, which updates itself in backward, under a linear classifier that Adam trains."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.head = torch.zeros(CLASSES, sum(workload.widths), device=device, requires_grad=True)
        self.bias = torch.zeros(CLASSES, device=device, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.head, self.bias], lr=0.005, fused=True)

    def step(self, forward: Forward, answers: Tensor) -> Tensor:
        """The mean loss before the update. The sum is what is minimised: torch's fp16 gradients would underflow."""
        logits = torch.nn.functional.linear(forward(), self.head, self.bias)
        loss = torch.nn.functional.cross_entropy(logits, answers, reduction="sum")
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach() / len(answers)


def lessons(workload: Workload, tokens: Tensor, steps: int, seed: int) -> list[Lesson]:
    """Places in the text, shuffled. None comes twice until all have come."""
    commonest = tokens.bincount(minlength=CLASSES).argsort(descending=True, stable=True)
    classes = commonest.argsort().clamp(max=CLASSES - 1)[tokens]
    generator = torch.Generator(tokens.device).manual_seed(seed)
    order = torch.randperm(len(tokens), generator=generator, device=tokens.device)
    places = order[torch.arange(steps * workload.batch, device=tokens.device) % len(tokens)]
    return [Lesson(batches.windows(workload, tokens, ends), classes[ends]) for ends in places.split(workload.batch)]


def train(lineup: Lineup, workload: Workload, course: list[Lesson]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Everyone's loss at each step, from the same start; and then the time of a step, on the wall clock."""
    one = Trial(lineup, workload)
    start, contenders = one.start * FIRST_SCALE, {}

    def curve(name: str, entrant: Entrant) -> pd.DataFrame:
        entrant.configure()
        entrant.layer.restart(start)
        model = Model(workload, lineup.run.device)
        forwards = [entrant.layer.bind(lesson.batch) for lesson in course]
        if name == FROZEN:
            forwards = list(map(torch.no_grad(), forwards))
        losses = [model.step(forward, lesson.answers) for forward, lesson in zip(forwards, course, strict=True)]
        if name != FROZEN:
            contenders[name] = entrant.timed(_again(model, forwards[-1], course[-1]), "wall")
        return pd.DataFrame({"contender": name, "step": range(len(course)), "loss": torch.stack(losses).tolist()})

    entrants = {FROZEN: one.entrants[OURS]} if OURS in one.entrants else {}
    curves = join(lineup.attempt(name, workload, curve, name, e) for name, e in (entrants | one.entrants).items())
    return curves, one.measure(MODEL_STEP, contenders, samples=30)


def gaps(curves: pd.DataFrame) -> pd.DataFrame:
    """Each curve's end, and its greatest distance from the peer's. Raises if ours is too far."""
    losses, peer = curves.pivot(index="step", columns="contender", values="loss"), _peer(curves)
    worst = (losses.div(losses[peer], axis=0) - 1).abs().max(skipna=False)
    for name, gap in worst.items():
        if name.startswith(OURS) and not gap <= LARGEST_GAP:
            raise AssertionError(f"{name}'s loss is up to {gap:.2%} from {peer}'s")
    table = {"first loss": losses.iloc[0], "last loss": losses.iloc[-1], f"gap from {peer}": worst.map("{:.1e}".format)}
    return pd.DataFrame(table).loc[curves["contender"].unique()].reset_index()


def draw(results: Results) -> Figure:
    curves = results.tables["losses"]
    losses, peer = curves.pivot(index="step", columns="contender", values="loss"), _peer(curves)
    figure, (loss, gap, time) = plt.subplots(1, 3, figsize=(13, 4.4), width_ratios=(4, 4, 3))
    for place, name in enumerate(curves["contender"].unique()):
        look = {"color": style.colour(name), "linewidth": 1.2, "linestyle": "--" if name == OURS_DEFAULTS else "-"}
        staggered = slice(place * len(losses) // 30, None, max(1, len(losses) // 5))  # since the curves coincide
        marks = {"marker": style.marker(name), "markersize": 5, "markevery": staggered}
        loss.plot(losses[name], label=name, **look, **marks)
        gap.plot((losses[name] / losses[peer] - 1).abs().where(lambda distance: distance > 0), **look, **marks)
    loss.set(title="Loss", xlabel="step", ylabel="cross-entropy")
    style.legend(figure)
    gap.set(title=f"Distance from {peer}", xlabel="step", ylabel="share of its loss, where they differ", yscale="log")
    gap.yaxis.set_major_formatter("{x:.0e}")
    gap.minorticks_off()
    style.bars(time, milliseconds(results.tables["samples"]), text=number)
    time.margins(x=0.5)
    time.set(title="A whole step", xlabel="ms, host included")
    return figure


def _again(model: Model, forward: Forward, lesson: Lesson) -> Callable[[], Tensor]:
    return lambda: model.step(forward, lesson.answers)


def _peer(curves: pd.DataFrame) -> str:
    return FBGEMM_CPU if (curves["contender"] == FBGEMM_CPU).any() else figures.baseline(curves)
