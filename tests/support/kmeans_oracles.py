"""K-means by its definitions, on the CPU and with none of the library's code."""

from fractions import Fraction

import numpy as np
import torch


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def blobs(n, d, k, seed=0, spread=1.0):
    """float64 NumPy rows around k centres."""
    rng = np.random.default_rng(seed)
    return rng.uniform(-10, 10, (k, d))[rng.integers(k, size=n)] + spread * rng.normal(size=(n, d))


def on_host(array):
    return torch.as_tensor(array).cpu().double()


def unit(rows):
    rows = on_host(rows)
    return rows / rows.norm(dim=-1, keepdim=True)


def distances(x, centres):
    return torch.cdist(on_host(x), on_host(centres), compute_mode="donot_use_mm_for_euclid_dist")


def nearest(x, centres):
    return distances(x, centres).argmin(-1).tolist()


def nearest_in_fractions(x, centres):
    def square(row, centre):
        return sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(row, centre, strict=True))

    centres = centres.tolist()
    return [min(range(len(centres)), key=lambda k: square(row, centres[k])) for row in x.tolist()]


def inertia(x, centres, weights=1):
    return (distances(x, centres).amin(-1).square() * on_host(weights)).sum(-1).tolist()


def means(x, labels, centres, weights=None):
    x, labels, result = on_host(x), on_host(labels), on_host(centres).clone()
    weights = torch.ones_like(labels) if weights is None else on_host(weights)
    for k in range(len(result)):
        members = labels == k
        if weights[members].sum() > 0:
            result[k] = weights[members] @ x[members] / weights[members].sum()
    return result
