"""What only a real GPU can show."""

import functools
import random
import string
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import MANUAL
from torch.utils.data import DataLoader

from kernelproof.gpu.card import free_memory
from kernelproof.gpu.device import GpuUnusableError

pytestmark = pytest.mark.gpu

PARAGRAPH = MANUAL[:50_000].strip() + "\n"


def test_no_allocation_from_the_driver_once_warm(gpu):
    def work():
        for text in (MANUAL, MANUAL.encode() * 20, "short", "x" * 10_000):
            gpu.encode_to_tensor(text)
        gpu.encode_batch_to_tensor(MANUAL.splitlines())
        torch.cuda.synchronize()

    def allocations():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            work()
        return [event.key for event in profile.key_averages() if "alloc" in event.key.lower()]

    torch.cuda.empty_cache()
    assert allocations()  # while cold, which shows that the profiler sees them
    work()
    work()
    assert not allocations()


@pytest.mark.parametrize("unit", ["plain words ", "x" * 40 + " ", "é" + "y" * 999, "🙂" + " ascii" * 100])
def test_working_memory(gpu, unit):
    text = unit * (16_000_000 // len(unit))
    for form in (text, text.encode()):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gpu.encode_to_tensor(form)
        assert torch.cuda.max_memory_allocated() - before <= 6 * len(text.encode())


@pytest.mark.parametrize(("name", "limit"), [("r50k_base", 11e6), ("o200k_base", 15e6)])
@pytest.mark.parametrize(("widest", "characters"), [("é", 2**20), ("水", 699_000), ("🙂", 2**19)])
def test_worst_case_buffers_stay_small(source, limit, widest, characters):
    gpu = source.load("cuda")
    text = (widest + "words " * characters)[: characters - 50] + "x" * 50
    gpu.encode_to_tensor(text)  # so that the output's size is guessed from a like text
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpu.encode_to_tensor(text)
    assert torch.cuda.max_memory_allocated() - before <= limit


def test_a_million_byte_piece_is_quick(gpu, oracle):
    piece = "".join(random.Random(0).choices(string.ascii_letters, k=10**6))
    assert gpu.encode(piece) == oracle.encode(piece)
    start = time.perf_counter()
    gpu.encode(piece)
    assert time.perf_counter() - start < 1  # quadratic merging would take minutes on any card


def test_large_uploads(gpu, oracle):
    ids = torch.tensor(oracle.encode(PARAGRAPH), dtype=torch.int32, device=gpu.device).repeat(1500)
    assert torch.equal(gpu.encode_to_tensor(PARAGRAPH * 1500), ids)
    assert torch.equal(gpu.encode_batch_to_tensor([PARAGRAPH] * 1500)[0], ids)
    lines = PARAGRAPH.split(". ")
    assert torch.equal(gpu.encode_batch_to_tensor(lines * 1000)[0], gpu.encode_batch_to_tensor(lines)[0].repeat(1000))
    assert torch.equal(gpu.encode_to_tensor(PARAGRAPH.encode() * 1500), ids)
    assert torch.equal(gpu.encode_batch_to_tensor([PARAGRAPH.encode()] * 1500)[0], ids)


def test_offsets_past_31_bits(gpu, oracle):
    if free_memory(gpu.device) < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    unit = PARAGRAPH + "z" * 5000 + "\n"
    copies = 2**31 // len(unit) + 100
    text = torch.tensor(list(unit.encode()), dtype=torch.uint8, device=gpu.device).repeat(copies)
    ids = torch.tensor(oracle.encode(unit), dtype=torch.int32, device=gpu.device)
    assert (gpu.encode_to_tensor(text).view(copies, -1) == ids).all()
    text[-2] = 0xFF
    with pytest.raises(ValueError, match=f"offset {len(text) - 2}$"):
        gpu.encode_to_tensor(text)


def test_cupy_arrays_and_mixed_batches(gpu):
    import cupy

    array = cupy.asarray(list(b"hello world"), cupy.uint8)
    assert gpu.encode(array) == [31373, 995]
    assert gpu.encode_batch([array, "hello", b"", array[5:]]) == [[31373, 995], [31373], [], [995]]


def test_threads_on_their_own_streams(gpu, oracle):
    def work(index):
        text = MANUAL[index * 1000 : index * 3000 + 10]
        with torch.cuda.stream(torch.cuda.Stream()):
            source = torch.tensor(list(text.encode()), dtype=torch.uint8, device=gpu.device)
            torch.cuda._sleep(1_000_000)  # a kernel on any other stream would run ahead of the copy below
            return gpu.encode(source.clone()) == gpu.encode(text) == oracle.encode(text)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


@pytest.mark.parametrize("name", ["Qwen"])
def test_calls_from_threads_with_their_own_rules(source):
    tok = source.load("cuda")

    def work(index):
        texts = [MANUAL[index * 500 + row : index * 600 + 9 * row] + "e\u0301<|im_end|>" for row in range(50)]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)
            ids = tok(texts, split_special_tokens=index % 2 > 0, return_offsets_mapping=index % 3 > 0).input_ids
        return (ids == source.ids(texts)) == index % 2

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


@pytest.mark.parametrize("name", ["o200k_base", "Qwen"])
@pytest.mark.parametrize("unit", ["plain words ", "水" * 40 + " ", "7", "e\u0301" + "y" * 999])
def test_working_memory_of_large_vocabularies(source, unit):
    tok, text = source.load("cuda"), (unit * (16_000_000 // len(unit.encode()))).encode()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ids = tok.encode_to_tensor(text)
    assert torch.cuda.max_memory_allocated() - before - ids.nbytes <= 8.5 * len(text)


@pytest.mark.parametrize("name", ["Qwen", "RoBERTa"])
@pytest.mark.parametrize("unit", ["plain words ", "e\u0301 7"])
def test_working_memory_of_offsets(source, unit):
    tok, text = source.load("cuda"), (unit * 1_000_000).encode()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tokens = tok(text, return_offsets_mapping=True, return_tensors="pt").input_ids.numel()
    assert torch.cuda.max_memory_allocated() - before <= 32 * len(text) + 150 * tokens


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loaders(gpu):
    def first_batch(context):
        collate = functools.partial(gpu, return_tensors="np")
        return next(
            iter(DataLoader(["hello world"], collate_fn=collate, num_workers=1, multiprocessing_context=context))
        )

    assert first_batch("spawn")["input_ids"].tolist() == [[31373, 995]]
    with pytest.raises(GpuUnusableError, match='multiprocessing_context="spawn"'):
        first_batch("fork")
