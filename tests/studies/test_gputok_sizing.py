"""The tokenizer's workloads on a host and a card with little memory."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelproof.lab import Run
from kernelproof.lab.bench import host
from kernelproof.studies.gputok import settings
from kernelproof.studies.gputok.experiments import generation, streaming
from kernelproof.studies.gputok.providers import GigatokenInParts, GigatokenWholeFile

pytestmark = pytest.mark.usefixtures("project", "shown")


@pytest.mark.parametrize(
    ("memory", "disk", "megabytes", "in_memory"),
    [(120e9, 60e9, 4000, True), (10e9, 60e9, 2097, False), (10e9, 1e9, 1049, True)],
)
def test_the_file_fits_the_host_and_its_disk(monkeypatch, memory, disk, megabytes, in_memory):
    monkeypatch.setattr(streaming, "host_bytes", lambda: memory)
    rooms = {Path("/dev/shm"): memory / 2}
    monkeypatch.setattr(streaming, "has_room", lambda folder, size: size <= rooms.get(folder, disk))
    run = Run("17_bpe_corpus", device="cpu", profile="full")
    run.on_gpu = True
    size = streaming.file_size(run, None, None)
    assert round(size / 1e6) == megabytes and (streaming.scratch_folder(None, size) in rooms) == in_memory
    assert [note.partition(", to fit")[0] for note in run.departures] == [
        f"the file has {megabytes:,} MB, not 4,000"
    ] * (megabytes < 4000)
    assert streaming.file_size(run, 9000, None) == 9e9


def test_a_peer_that_would_hold_the_whole_file_is_left_out_before_it_could_be_killed(monkeypatch):
    monkeypatch.setattr(host, "host_bytes", lambda: 10e9)
    benchmark = SimpleNamespace(workload=SimpleNamespace(size=4e9))  # on which the recorded peak is 11.8 GB
    assert streaming.ToShards.prepare(benchmark, GigatokenInParts()) == []
    with pytest.raises(MemoryError):
        streaming.ToShards.prepare(benchmark, GigatokenWholeFile())


def test_more_bulk_text_than_the_host_holds_is_refused(monkeypatch):
    monkeypatch.setattr(settings, "host_bytes", lambda: 10e9)
    settings.check(Run("14_bpe_throughput", device="cpu", megabytes=256, document_characters=100))
    with pytest.raises(ValueError, match="megabytes: 4,000 would run out of memory"):
        settings.check(Run("14_bpe_throughput", device="cpu", megabytes=4000, document_characters=100))


def test_the_model_takes_fewer_prompts_at_once_where_they_do_not_fit():
    def count_on(padded, **_):
        if len(padded) > 30:
            raise torch.OutOfMemoryError
        return torch.cat([padded, padded[:, -1:] + 1], 1)

    model = SimpleNamespace(config=SimpleNamespace(eos_token_id=0, n_positions=8), device="cpu", generate=count_on)
    prompts = [(first,) for first in range(1, 101)]
    assert generation.generate(model, {"any": prompts}, 1) == {prompt: [prompt[0] + 1] for prompt in prompts}
