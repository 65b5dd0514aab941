import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from samples import GPT2

from kernelproof import KMeans, Tokenizer
from kernelproof.bpe.corpus import tokenize_files
from kernelproof.lab import Run, style
from kernelproof.studies.gputok import workloads
from kernelproof.studies.gputok.experiments import streaming
from kernelproof.studies.pipeline import steps


def test_the_corpus_notebook(execute, tmp_path):
    tables = execute("17_bpe_corpus", file_megabytes=0.02, folder=str(tmp_path)).tables
    samples = tables["samples"]
    assert set(tables["records"]["file"]) == {workloads.JSON_LINES, workloads.PARQUET}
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


@pytest.mark.parametrize("parameter", ["files", "corpus"])
def test_the_pipeline_finds_planted_subjects(execute, tmp_path, parameter):
    rng = np.random.default_rng(0)
    subjects = [
        ["wind", "storm", "rain", "cloud"],
        ["album", "song", "band", "guitar"],
        ["king", "queen", "war", "army"],
    ]
    texts = ["", *(" the " + " ".join(rng.choice(subjects[at % 3], 20)) for at in range(60))]
    file = tmp_path / "a.jsonl"
    file.write_text("\n".join(json.dumps({"body": text}) for text in texts))
    given = {parameter: [str(file)] if parameter == "files" else str(file)}
    results = execute("50_pipeline", **given, field="body", embeddings=None, clusters=3)
    clusters = results.tables["clusters"]
    assert "token vectors" in results.manifest["data"]
    assert list(clusters["documents"]) == [20] * 3
    assert sorted(sorted(words.split(", ")[:4]) for words in clusters["words"]) == sorted(map(sorted, subjects))


RECORDS = pd.DataFrame({"text": "no", "body": ["café", "two\n\nlines", "a long one\n" * 50]})


@pytest.mark.parametrize(
    ("corpus", "field", "write"),
    [
        ("a.jsonl", "body", lambda file: RECORDS.to_json(file, orient="records", lines=True)),
        ("a.json:field=body", "text", lambda file: RECORDS.to_json(file, orient="records")),
        ("a.parquet:field=body", "body", RECORDS.to_parquet),
        ("part:format=csv:encoding=cp1252", "body", lambda file: RECORDS.to_csv(file, index=False, encoding="cp1252")),
    ],
)
def test_a_corpus_of_records_gives_a_document_for_each(project, tmp_path, corpus, field, write):
    write(tmp_path / corpus.partition(":")[0])
    run, tokenizer = Run("50_pipeline", device="cpu"), Tokenizer.from_pretrained(GPT2, "cpu")
    inputs, options = steps.inputs(run, [], f"{tmp_path}/{corpus}", field, str(tmp_path))
    shards = tokenize_files(inputs, tmp_path / "out", tokenizer, **options)
    spans = itertools.pairwise(shards.offsets)
    assert [tokenizer.decode(shards.tokens(*span).tolist()) for span in spans] == list(RECORDS["body"])


@pytest.mark.parametrize(
    ("corpus", "way"), [(None, "`corpus` or `files`"), ("a.txt", ":format=csv"), ("a.csv:field=text", "only one")]
)
def test_a_field_that_would_be_ignored_is_refused(project, tmp_path, corpus, way):
    (tmp_path / "a.txt").write_text("Some prose.")
    RECORDS.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=way):
        steps.inputs(Run("50_pipeline", device="cpu"), [], corpus and f"{tmp_path}/{corpus}", "body", str(tmp_path))


def test_the_pipeline_takes_a_corpus_of_one_line(execute, tmp_path):
    (file := tmp_path / "a.txt").write_text("1 + 1")
    assert list(execute("50_pipeline", corpus=str(file), embeddings=None).tables["clusters"]["documents"]) == [1]


def test_wrong_vectors_and_labels_fail_the_check():
    bags, table = steps.Bags(np.arange(2), torch.tensor([0, 1]), torch.tensor([0, 1, 2])), torch.eye(2)
    km = KMeans(2, init=table, metric="cosine", device="cpu").fit(table)
    steps.check(bags, torch.ones(2), table, table, km)
    with pytest.raises(AssertionError):
        steps.check(bags, torch.ones(2), table, table * 1.001, km)
    km.labels_ = km.labels_.flip(0)
    with pytest.raises(AssertionError):
        steps.check(bags, torch.ones(2), table, table, km)
