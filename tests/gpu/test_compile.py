"""Hopper's programs compile with NVRTC in each of their forms, and `gpu.jit` keeps what it compiles."""

import pytest
import torch
from host_stream import kernel_names
from marks import thorough
from resource_usage import cuda_usage
from triton_scripts import require_compilers

from kernelproof.gpu.jit import HOPPER_ONLY, CompileError, Program, cached_cubin
from kernelproof.lce.cuda import hopper, hopper_tiles
from kernelproof.lce.cuda.hopper_tiles import Job, tiles_for
from kernelproof.studies.tlx.experiments import roles
from kernelproof.studies.tlx.tuning import Tuning


def usage_on_hopper(program):
    require_compilers()
    return cuda_usage(program.source(), 90, program.options)


@pytest.mark.parametrize(
    ("d", "dtype", "vector", "cosine"),
    [
        (128, torch.float16, 8, False),
        (3, torch.int64, 1, True),
        (450, torch.bfloat16, 2, False),
        (64, torch.float32, 4, True),
        thorough(1664, torch.float32, 4, True),
    ],
)
def test_the_hopper_ranking_compiles(d, dtype, vector, cosine):
    pytest.importorskip("triton")
    from kernelproof.kmeans.cuda.rank_programs import Problem, with_wgmma

    assert "rank" in usage_on_hopper(with_wgmma(Problem(d, dtype, vector, cosine, True)).program)


@pytest.mark.parametrize("job", Job)
@pytest.mark.parametrize(("m", "dtype"), [(433, torch.float16), (190, torch.bfloat16), thorough(256, torch.float16)])
def test_the_hopper_linear_compression_compiles_without_spills(m, dtype, job):
    for kernels in hopper.TILING, *(hopper_tiles.program(t, job, dtype, torch.int64) for t in tiles_for(m)[:2]):
        assert usage_on_hopper(kernels)[kernel_names(kernels)[0]].spilled == 0


@pytest.mark.gpu
def test_a_binary_is_kept_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void mark(int* place) { *place = 1; }'
    cubin = cached_cubin(source, (HOPPER_ONLY,))
    made = cubin.stat().st_mtime_ns
    assert b".text.mark" in cubin.read_bytes()
    assert cached_cubin(source, (HOPPER_ONLY,)).stat().st_mtime_ns == made
    with pytest.raises(CompileError, match="undeclared"):
        cached_cubin(source.replace("1", "undeclared"), (HOPPER_ONLY,))
    assert list(tmp_path.iterdir()) == [cubin]


def test_headers_are_inlined_once(tmp_path):
    (tmp_path / "shared.cuh").write_text("#pragma once\nint shared;\n")
    (tmp_path / "main.cu").write_text('#include "shared.cuh"\n#include "./shared.cuh"\nint size = SIZE;\n')
    source = Program(tmp_path / "main.cu", {"SIZE": 3}).source()
    assert [line for line in source.splitlines() if line and not line.startswith("#line")] == [
        "#define SIZE 3",
        "int shared;",
        "int size = SIZE;",
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("tile", [[32, 64, 32], [256, 64, 128], [256, 128, 32], [128, 192, 64]], ids=str)
def test_a_readers_tile_compiles_with_and_without_a_producer(tile, separate):
    (chosen,) = roles.tiles(Tuning(tile))
    kernels = roles.Variant(chosen._replace(stages=2), separate).program(torch.bfloat16, traced=True)
    assert "multiply" in usage_on_hopper(kernels)
