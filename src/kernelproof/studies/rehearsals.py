"""First calls of the kernels that notebooks are about to time, so that they can be compiled on many cores at once.

Nothing that tunes itself and keeps the choice on disk belongs here, such as torch.compile: the card is busy meanwhile.
Each function imports its own study, since each runs in a process of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kernelproof.lab import Run, style
from kernelproof.lab.runner.head_start import Rehearsal

Parameters = Mapping[str, Any]

_SHARE_OF_THE_CARD = 1 / 12  # what needs more is left to its notebook
_VOCABULARY_SHARES, _EMBEDDING_SHARES = 5, 3


def for_notebooks(notebooks: Mapping[str, Parameters]) -> list[Rehearsal]:
    """For the notebooks that are going to run, each with the parameters that it was given."""
    return [
        partial(_rehearse, work, notebook, given)
        for notebook, given in notebooks.items()
        for work in _work_for(notebook, notebooks)
    ]


def _work_for(notebook: str, others: Mapping[str, Parameters]) -> Iterator[Callable[[Run], None]]:
    if notebook == "15_bpe_vocabularies":
        yield from (partial(_vocabularies, share) for share in range(_VOCABULARY_SHARES))
    elif notebook in ("21_kmeans_assign", "23_kmeans_end_to_end"):
        kernels = _assignments if notebook == "21_kmeans_assign" else _iterations
        yield from (partial(kernels, ours) for ours in (True, False))
    elif notebook == "30_tbe_forward" or (notebook == "34_tbe_step" and "30_tbe_forward" not in others):
        yield from (partial(_embedding_bags, share) for share in range(_EMBEDDING_SHARES))
    elif notebook == "40_lce_ladder":
        yield from (_rebuilt_compressions, _our_compressions)


def _rehearse(work: Callable[[Run], None], notebook: str, given: Parameters) -> bool:
    run = Run(notebook, **given)
    if run.on_gpu:
        torch.cuda.set_per_process_memory_fraction(_SHARE_OF_THE_CARD, run.device)
    work(run)
    return True


def _vocabularies(share: int, run: Run) -> None:
    from kernelproof.studies.gputok import by_vocabulary, stress, vocabularies

    names = run.parameters.get("vocabularies") or vocabularies.of_profile(run)
    if own := names[share::_VOCABULARY_SHARES]:
        for source in vocabularies.available(run, [], own, run.parameters.get("rank_files")):
            by_vocabulary.Field(run, source).ours.encode_ordinary("".join(stress.long_runs(run.seed, 1000)))


def _assignments(ours: bool, run: Run) -> None:
    from kernelproof.studies.flash_kmeans import assignment, workloads

    lineup = _kmeans_lineup(run, ours)
    plan = assignment.main_plan(lineup, workloads.parse_shape(run.parameters.get("shape")))
    for case, names in {**plan, **assignment.between_plan(lineup)}.items():
        for name in lineup.present(names) if (data := lineup.data(case)) else ():
            lineup.attempt(name, case, lambda library, data: library.assign(*data)(), lineup.libraries[name], data)


def _iterations(ours: bool, run: Run) -> None:
    from kernelproof.studies.flash_kmeans import iteration

    lineup = _kmeans_lineup(run, ours)
    grid = iteration.map_cases(lineup, run.parameters.get("map_points"), run.parameters.get("map_clusters"))
    for case, names in iteration.plan(lineup, grid).items():
        for name in lineup.present(names) if (data := lineup.data(case)) else ():
            lineup.attempt(name, case, lambda library, data: library.lloyd(*data)(2), lineup.libraries[name], data)


def _kmeans_lineup(run: Run, ours: bool) -> Any:
    from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup

    return Lineup(run, [style.OURS, style.OURS_INEXACT] if ours else [DESIGN, style.FLASHLIB])


def _embedding_bags(share: int, run: Run) -> None:
    """Their kernels depend on widths and bag lengths, so small tables and batches will do."""
    from kernelproof.studies.fbtriton import catalogue, trial
    from kernelproof.studies.fbtriton.lineup import DESIGN, OURS_DEFAULTS, Lineup
    from kernelproof.studies.fbtriton.workloads import Limits

    lineup, small = Lineup(run, [style.OURS, OURS_DEFAULTS, DESIGN]), Limits(32 << 20, 1 << 23)
    family = [workload for workload in lineup.family() if not workload.text]
    for workload in family[share::_EMBEDDING_SHARES]:  # members with the same widths fall into the same share
        trial.Trial(lineup, workload.within(small), [style.OURS, DESIGN])
    for workload in lineup.fit(catalogue.BASELINES)[share::_EMBEDDING_SHARES]:
        trial.Trial(lineup, workload.within(small))


def _rebuilt_compressions(run: Run) -> None:
    from kernelproof.studies.tlx import contenders
    from kernelproof.studies.tlx.lineup import Lineup

    lineup = Lineup(run, run.parameters.get("lce_shape"))
    inputs = lineup.generate(lineup.shape, padded=True)
    for name in [name for name, entry in contenders.ENTRIES.items() if entry.form is None and run.on_gpu]:
        if not isinstance(rebuilt := contenders.rebuilt(name, inputs), str):
            for setting in rebuilt.settings:
                lineup.attempt(name, setting, rebuilt.form(setting)(inputs))


def _our_compressions(run: Run) -> None:
    from kernelproof import linear_compress
    from kernelproof.lab.bench.roster import THE_DATA
    from kernelproof.studies.tlx import other_work, sweeps
    from kernelproof.studies.tlx.lineup import Lineup

    lineup = Lineup(run, run.parameters.get("lce_shape"))
    swept = [(shape, lineup.dtype) for _, shape in sweeps.points(lineup)]
    for work in [*other_work.forward_cases(lineup).values(), *swept]:
        lineup.attempt(THE_DATA, work, lambda s, t: linear_compress(*lineup.generate(s, dtype=t, padded=True)), *work)
