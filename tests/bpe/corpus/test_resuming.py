"""However a run stops, and on however many ranks, it ends with the same bytes."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from corpus_files import contents, ids_in, json_array, json_lines, parquet, saved, table
from filelock import FileLock
from marks import thorough
from real_ranks import Died, outcomes, results
from samples import GPT2

import kernelproof
from kernelproof import Tokenizer, cli
from kernelproof.bpe.corpus import BrokenRecordError, tokenize_files
from kernelproof.bpe.corpus.plan import Plan, Settings
from kernelproof.gpu.ranks import RankError
from kernelproof.readers.sources import inspect_all


@pytest.fixture
def files(tmp_path, documents):
    return [
        saved(tmp_path / "a.txt", "".join(documents[:20])),
        saved(tmp_path / "b.jsonl.gz", json_lines(documents)),
        parquet(tmp_path / "c.parquet", documents[:30]),
    ]


@pytest.fixture
def clean(run, files):
    return contents(run(files).folder)


def job(files, out, before=None, device="cpu", **options):
    def work(group):
        tokenizer = Tokenizer.from_pretrained(GPT2, device)
        if before:
            before(group.rank())
        return len(tokenize_files(files, out, tokenizer, **{"shard_bytes": 2000, "process_group": group, **options}))

    return work


def killed_at(rename, on_rank=0):
    def before(rank):
        counter, move = itertools.count(1), Path.replace

        def counted(draft, target):
            if rank == on_rank and (next(counter) == rename or Path(target).name == rename):
                os.kill(os.getpid(), signal.SIGKILL)
            return move(draft, target)

        Path.replace = counted

    return before


def whole_shards(out, clean):
    shards = {file.name: file.read_bytes() for file in out.glob("*.bin")}
    assert shards.items() <= clean.items() and not (out / "manifest.json").exists()
    return shards


@pytest.mark.parametrize("rename", [1, 12, thorough(19), "manifest.json"])
def test_a_killed_run_resumes(run, files, clean, tmp_path, rename):
    out = tmp_path / "killed"
    assert isinstance(outcomes(1, job(files, out, killed_at(rename)))[0], Died)
    kept = {name: (out / name).stat().st_ino for name in whole_shards(out, clean)}
    links = [os.link(out / name, tmp_path / name) for name in kept]  # so that no new file gets the same inode
    assert contents(run(files, out).folder) == clean
    assert sum((out / name).stat().st_ino != inode for name, inode in kept.items()) <= 1
    assert len(links) >= {1: 0, 12: 3}.get(rename, 6)


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.json.gz", json_array)])
def test_a_run_that_stopped_inside_a_parsed_file_resumes(run, tmp_path, documents, name, write):
    file, out = (
        saved(tmp_path / name, write(documents).replace("the", "\udcff", 2).encode(errors="surrogateescape")),
        tmp_path / "killed",
    )
    clean = contents(run(file, skip_broken=True).folder)
    assert isinstance(outcomes(1, job([file], out, killed_at(12), skip_broken=True))[0], Died)
    assert whole_shards(out, clean) and "skipped.jsonl" in clean
    assert contents(run(file, out, skip_broken=True).folder) == clean


def test_version_1_s_commit_markers_still_count(cpu, tmp_path):
    """A commit marker holds its task's fingerprint and a number of blocks. These values are the first release's."""
    text = "".join(f"word {'x' * (n * n % 1500)}\n" for n in range(60))
    files = [saved(tmp_path / "a.txt.gz", "\ufeff" + text), saved(tmp_path / "b.jsonl", json_lines(text.split("\n")))]
    plan = Plan(inspect_all(files), Settings("00", "<u2", "text", False, None, 2000), cpu.vocabulary, False)
    parts = [part for task in plan.tasks for _, part in task.parts]
    blocks = [
        plan.readers[part.source.format].blocks(part, 500, lambda size: np.empty(size, np.uint8)) for part in parts
    ]
    assert zlib.crc32(repr([[block.size for block in each] for each in blocks]).encode()) == 281984150
    moved = parts[1]._replace(source=replace(parts[1].source, path="/b.jsonl", modified_ns=1))
    assert plan._fingerprint([(1, moved)]).startswith("e9b645a5fcfb1c87")


def test_a_full_disk_leaves_no_half_written_shard(run, files, clean, tmp_path):
    def limit_files(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    out = tmp_path / "full"
    (error,) = outcomes(1, job(files, out, limit_files))
    assert isinstance(error, OSError) and error.errno == errno.EFBIG
    assert whole_shards(out, clean) and not list(out.rglob("*.draft"))
    assert contents(run(files, out).folder) == clean


def test_a_mended_file_is_read_again_and_the_others_are_not(run, files, tmp_path, oracle):
    out, last = tmp_path / "repaired", saved(tmp_path / "last.jsonl", json_lines(["word " * 300] * 5) + "{\n")
    with pytest.raises(BrokenRecordError):
        run([*files, last], out)
    first, *_ = damaged = sorted(out.glob("*.bin"))[:2]
    written = first.stat().st_mtime_ns
    damaged[1].write_bytes(b"")
    saved(last, json_lines(["other"]))
    assert contents(run([*files, last], out).folder) == contents(run([*files, last]).folder)
    assert first.stat().st_mtime_ns == written and ids_in(out)[-1] == oracle.encode("other")


def test_skipping_is_not_inherited(run, tmp_path):
    file = saved(tmp_path / "a.jsonl", "{\n" + json_lines(["word " * 300] * 5))
    outcomes(1, job([file], out := tmp_path / "out", killed_at("manifest.json"), skip_broken=True))
    with pytest.raises(BrokenRecordError):
        run(file, out)
    run(file, out, skip_broken=True)
    with pytest.raises(ValueError, match="without the broken records"):
        run(file, out)


def test_other_work_is_never_overwritten(run, files, tmp_path):
    finished, unfinished, foreign = run(files).folder, tmp_path / "unfinished", tmp_path / "foreign"
    outcomes(1, job(files, unfinished, killed_at(12)))
    foreign.mkdir()
    saved(foreign / "train.bin", "mine")
    before = list(map(contents, (finished, unfinished, foreign)))
    for out in finished, unfinished:
        with pytest.raises(ValueError, match="another list of files"):
            run(files[::-1], out)
        with pytest.raises(ValueError, match="another end_token"):
            run(files, out, append_eot=True)
    with pytest.raises(ValueError, match=r"already holds train\.bin"):
        run(files, foreign)
    with FileLock(unfinished / ".unfinished" / "lock"), pytest.raises(ValueError, match="another run"):
        run(files, unfinished)
    assert len(run(files, finished)) > 100
    saved(files[0], "changed")
    with pytest.raises(ValueError, match="has changed since"):
        run(files, finished)
    assert list(map(contents, (finished, unfinished, foreign))) == before


def test_a_run_that_wrote_nothing_does_not_bind_its_folder(run, tmp_path):
    file = saved(tmp_path / "a.jsonl", json_lines(["a"], "body"))
    with pytest.raises(BrokenRecordError):
        run(file, tmp_path / "out")
    assert len(run(file, tmp_path / "out", field="body")) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(run, cpu, files, monkeypatch):
    encode = cpu._encoder.encode
    monkeypatch.setattr(cpu._encoder, "encode", lambda *a, **k: (os.utime(files[0], (1, 1)), encode(*a, **k))[1])
    with pytest.raises(ValueError, match="changed while"):
        run(files)


@pytest.mark.parametrize(
    ("size", "backend", "device"),
    [
        (3, "gloo", "cpu"),
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ranks_write_the_same(files, clean, tmp_path, size, backend, device):
    results(size, job(files, tmp_path / "ranks", device=device), backend=backend)
    assert contents(tmp_path / "ranks") == clean


def test_a_dead_rank_stops_the_others_and_fewer_go_on(run, files, clean, tmp_path):
    first, dead = outcomes(2, job(files, tmp_path / "ranks", killed_at(4, on_rank=1)), seconds=60)
    assert isinstance(dead, Died) and isinstance(first, RankError)
    assert contents(run(files, tmp_path / "ranks").folder) == clean


def test_a_broken_record_reaches_every_rank(files, tmp_path):
    errors = outcomes(2, job([*files, saved(tmp_path / "d.jsonl", "\n{")], tmp_path / "ranks"))
    assert {type(error) for error in errors} == {BrokenRecordError, RankError}
    assert all("d.jsonl, line 2" in str(error) for error in errors)


def test_ranks_must_agree(files, tmp_path):
    errors = outcomes(2, job(files, tmp_path / "ranks", lambda rank: rank and files.reverse()))
    assert all("the ranks differ" in str(error) for error in errors) and not (tmp_path / "ranks").exists()


def test_the_command_under_torchrun(files, clean, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "kernelproof", "tokenize", *files, "--out", tmp_path / "ranks", "--shard-bytes", "2000"]
    environment = os.environ | {"PYTHONPATH": str(Path(kernelproof.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run([*launch, "--nproc-per-node=2", *command], env=environment, capture_output=True, timeout=200)
    assert ended.returncode == 0, ended.stderr.decode()
    assert contents(tmp_path / "ranks") == clean
    assert ended.stdout.count(b"documents") == 1 and b"100%" in ended.stderr


def test_the_command_s_errors(tmp_path, capsys):
    command = ["tokenize", str(saved(tmp_path / "a.jsonl", '{"text": "a"}\n{')), "--out", str(tmp_path / "out")]
    assert cli.main(command) == 2 and "a.jsonl, line 2" in capsys.readouterr().err
    assert cli.main([*command, "--tokenizer", str(tmp_path)]) == 2 and "tokenizer.json" in capsys.readouterr().err
    assert cli.main([*command, "--skip-broken", "--quiet"]) == 0
    assert capsys.readouterr() == ("", f"kernelproof: broken records: 1, listed in {tmp_path}/out/skipped.jsonl\n")
