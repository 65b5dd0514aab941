"""A run ignores a rehearsal that fails, so only these tests would notice one that no longer fits its study."""

from pathlib import Path

import pytest
import torch

from kernelproof.lab.bench.processes import run_in_subprocess
from kernelproof.lab.project import Project
from kernelproof.studies import rehearsals

NOTEBOOKS = [path.stem for path in Project(Path(__file__).parents[2]).notebooks()]
REHEARSED = ["15_bpe_vocabularies", "21_kmeans_assign", "23_kmeans_end_to_end", "30_tbe_forward", "40_lce_ladder"]


def test_the_embedding_kernels_are_rehearsed_once():
    calls = rehearsals.for_notebooks({name: {} for name in NOTEBOOKS})
    assert list(dict.fromkeys(call.args[1] for call in calls)) == REHEARSED
    assert rehearsals.for_notebooks({"34_tbe_step": {}})


@pytest.mark.thorough
@pytest.mark.parametrize("name", REHEARSED)
def test_they_run_on_a_cpu(project, name):
    calls = rehearsals.for_notebooks({name: {"device": "cpu"}})
    assert [call() for call in calls] == [True] * len(calls)
    assert not project.results("cpu-quick").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("name", REHEARSED)
def test_they_run_on_a_gpu(project, name):
    for call in rehearsals.for_notebooks({name: {"profile": "quick", "device": torch.cuda.current_device()}}):
        with run_in_subprocess(call) as result:  # as in a run, since it limits its process's share of the card
            assert result() is True
