import json

import numpy as np
import pandas as pd
import pytest
import torch

from kernelproof import KMeans
from kernelproof.lab import Run, style
from kernelproof.studies import pipeline
from kernelproof.studies.gputok import streaming


def test_the_corpus_notebook(execute, tmp_path):
    tables = execute("17_bpe_corpus", file_megabytes=0.02, folder=str(tmp_path)).tables
    samples = tables["samples"]
    assert set(tables["records"]["file"]) == {streaming.JSON_LINES, streaming.PARQUET}
    assert samples["contender"][0] == style.OURS and (samples["seconds"] < samples["process_seconds"]).all()
    assert samples["peak_bytes"].between(1e7, 4e9).all()


def test_wrong_shards_fail_the_check(tmp_path):
    def holds(*shards):
        files = [tmp_path / f"{at}.bin" for at in range(len(shards))]
        for file, ids in zip(files, shards, strict=True):
            np.array(ids, np.uint16).tofile(file)
        return streaming.repeats(files, [1, 2, 3], 2)

    assert holds([1, 2, 3, 1], [2, 3])
    assert not holds([1, 2, 3], [1, 3, 2]) and not holds([1, 2, 3]) and not holds()


def test_the_targets_take_the_best_peer_and_the_worst_memory(project):
    rows = [
        (4e8, style.OURS, 0.5, 3.0, 3e9),
        (4e9, style.OURS, 1.0, 4.0, 2e9),
        (4e9, "gigatoken, whole file", 3.0, 3.5, 9e9),
        (4e9, "gigatoken, in parts", 1.5, 2.0, 5e9),
    ]
    run = Run("17_bpe_corpus", device="cpu")
    columns = ["bytes", "contender", "seconds", "process_seconds", "peak_bytes"]
    streaming.judge(run, pd.DataFrame(rows, columns=columns), [])
    found = run.results().manifest["findings"]
    targets = streaming.SPEED, streaming.AGAINST_GIGATOKEN, streaming.MEMORY
    assert [found[target]["ours"]["value"] for target in targets] == [4, 1.5, 3]
    assert "with them it is 0.5×" in found[streaming.AGAINST_GIGATOKEN]["departures"][-1]


def test_the_pipeline_finds_planted_subjects(execute, tmp_path):
    rng = np.random.default_rng(0)
    subjects = [
        ["wind", "storm", "rain", "cloud"],
        ["album", "song", "band", "guitar"],
        ["king", "queen", "war", "army"],
    ]
    texts = ["", *(" the " + " ".join(rng.choice(subjects[at % 3], 20)) for at in range(60))]
    file = tmp_path / "a.jsonl"
    file.write_text("\n".join(json.dumps({"body": text}) for text in texts))
    clusters = execute("50_pipeline", files=[str(file)], field="body", embeddings=None, clusters=3).tables["clusters"]
    assert list(clusters["documents"]) == [20] * 3
    assert sorted(sorted(words.split(", ")[:4]) for words in clusters["words"]) == sorted(map(sorted, subjects))


def test_the_pipeline_takes_a_corpus_of_one_line(execute, tmp_path):
    (file := tmp_path / "a.txt").write_text("1 + 1")
    assert list(execute("50_pipeline", corpus=str(file), embeddings=None).tables["clusters"]["documents"]) == [1]


def test_wrong_vectors_and_labels_fail_the_check():
    bags, table = pipeline.Bags(np.arange(2), torch.tensor([0, 1]), torch.tensor([0, 1, 2])), torch.eye(2)
    km = KMeans(2, init=table, metric="cosine", device="cpu").fit(table)
    pipeline.check(bags, torch.ones(2), table, table, km)
    with pytest.raises(AssertionError):
        pipeline.check(bags, torch.ones(2), table, table * 1.001, km)
    km.labels_ = km.labels_.flip(0)
    with pytest.raises(AssertionError):
        pipeline.check(bags, torch.ones(2), table, table, km)
