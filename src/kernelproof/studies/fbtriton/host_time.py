"""Two ways for a caller to cut the host's share of a short step."""

from collections.abc import Callable

import pandas as pd
import torch

from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.style import FBGEMM, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import trial
from kernelproof.studies.fbtriton.lineup import DESIGN, Lineup
from kernelproof.studies.fbtriton.trial import WITH_HOST, Entrant, Trial
from kernelproof.studies.fbtriton.workloads import Workload

ONE_THREAD, GRAPH = f"{WITH_HOST}, autograd on one thread", f"{WITH_HOST}, as a CUDA graph"
SAMPLES = 60


def sweep(lineup: Lineup, workload: Workload) -> pd.DataFrame:
    return trial.sweep(lineup, [workload], _both_ways, (OURS, DESIGN, FBGEMM, FBGEMM_CPU))


def times(samples: pd.DataFrame) -> pd.DataFrame:
    return tidy.times(samples.assign(case=samples["work"]))


def _both_ways(one: Trial) -> pd.DataFrame:
    steps = {name: entrant.timed(entrant.step, "wall") for name, entrant in one.entrants.items()}
    with torch.autograd.set_multithreading_enabled(False):
        parts = [one.measure(ONE_THREAD, steps, SAMPLES)]
    if one.run.device.type == "cuda" and (ours := one.entrants.get(OURS)):
        parts.append(one.measure(GRAPH, {OURS: ours.timed(_captured(ours), "wall")}, SAMPLES))
    return join(parts)


def _captured(entrant: Entrant) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        entrant.step()
    before = entrant.layer.state[0].clone()
    graph.replay()
    if entrant.layer.state[0].equal(before):
        raise AssertionError("the captured step did not train")
    return graph.replay
