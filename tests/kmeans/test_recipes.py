"""Runs the code of docs/kmeans-recipes.md, and checks what it makes by brute force in float64."""

import re
from pathlib import Path

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch

faiss = pytest.importorskip("faiss")

PAGE = Path(__file__).parents[2] / "docs" / "kmeans-recipes.md"
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M))


def run(title, *names):
    exec(RECIPES[title], made := {})
    return [made[name] for name in names]


def test_an_ivf_index_searches_the_lists_of_our_centres():
    vectors, queries, km, index, probes, *results = run(
        "An IVF index for FAISS", "vectors", "queries", "km", "index", "probes", "found", "found_too"
    )
    homes = np.array(oracles.nearest(vectors, km.cluster_centers_))
    for number in range(index.nlist):
        stored = faiss.rev_swig_ptr(index.invlists.get_ids(number), index.invlists.list_size(number))
        assert stored.tolist() == np.flatnonzero(homes == number).tolist()
    expected_probes = oracles.distances(queries, km.cluster_centers_).argsort()[:, :4]
    assert probes.tolist() == expected_probes.tolist()
    probed = (torch.from_numpy(homes) == expected_probes[..., None]).any(1)
    expected = oracles.distances(queries, vectors).where(probed, torch.inf).argsort()[:, :10].tolist()
    assert [found.tolist() for found in results] == [expected, expected]

    theirs = faiss.Kmeans(32, index.nlist, niter=25)
    theirs.train(vectors)
    assert oracles.inertia(vectors, km.cluster_centers_) < 1.01 * oracles.inertia(vectors, theirs.centroids)


def test_faiss_gives_our_codebooks_our_codes():
    vectors, km, codes, index = run("Product-quantizer codebooks", "vectors", "km", "codes", "index")
    parts = np.split(vectors, 4, axis=1)
    assert codes.T.tolist() == [oracles.nearest(*pair) for pair in zip(parts, km.cluster_centers_, strict=True)]
    assert np.array_equal(index.pq.compute_codes(vectors), codes)
    decoded = np.hstack([codebook[code] for codebook, code in zip(km.cluster_centers_, codes.T, strict=True)])
    assert np.array_equal(index.reconstruct_n(0, len(vectors)), decoded)

    theirs = faiss.ProductQuantizer(32, 4, 8)
    theirs.cp.min_points_per_centroid = 1
    theirs.train(vectors)
    their_error = np.square(theirs.decode(theirs.compute_codes(vectors)) - vectors).sum()
    assert np.square(decoded - vectors).sum() < 1.05 * their_error


def test_deduplication_finds_the_pairs_across_borders_too():
    embeddings, kept, duplicates = run("Semantic deduplication", "embeddings", "kept", "duplicates")
    unit = oracles.unit(embeddings)
    expected = (unit @ unit.T > 0.9).tril(-1).any(1)
    assert expected.sum() == 500 and torch.equal(kept, embeddings[~expected])
    within_clusters = duplicates(embeddings, clusters=20, similarity=0.9, probes=1)
    assert within_clusters.sum() < 500 and expected[within_clusters].all()
