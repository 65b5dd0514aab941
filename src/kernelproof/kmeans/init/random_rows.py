"""`init="random"`: Forgy's initialization, with weights."""

import numpy as np
import torch

from kernelproof.kmeans.inputs.dataset import Dataset


def random_rows(data: Dataset, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: K different rows of each problem, drawn in proportion to their weights."""
    batch, n, _ = data.shape
    if data.weights is None:
        rows = [rng.choice(n, k, replace=False) for _ in range(batch)]
    else:  # the first K to arrive, when each row comes at a rate equal to its weight
        rates = data.all_gather(data.weights).cpu().numpy()
        if (fewest := np.count_nonzero(rates, axis=1).min()) < k:
            raise ValueError(f'init="random" needs n_clusters={k} rows with weight, but sample_weight leaves {fewest}')
        rows = [np.argpartition(-rate / rng.standard_exponential(n), k - 1)[:k] for rate in rates]
    return data.centres_at(data.ranks.broadcast(torch.from_numpy(np.stack(rows)).to(data.row_device)))
