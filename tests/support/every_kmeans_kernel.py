"""A short run through every path of the k-means kernels, for compute-sanitizer."""

import torch

from kernelproof.gpu.streams import current_stream
from kernelproof.kmeans import KMeans, assign, nearest, update
from kernelproof.kmeans.cuda.assignment import Assigner
from kernelproof.kmeans.inputs.points import Points

torch.manual_seed(0)
for batch, n, k, d in [(2, 333, 130, 37), (1, 8300, 8201, 37), (1, 70, 3, 450)]:
    x = torch.randn(batch, n, d, device="cuda")
    x[:, 1] = x[:, 0]  # a tie, and then an empty cluster
    model = KMeans(k, x[:, :k], max_iter=3, tol=None).fit(x)
    assert torch.equal(nearest(x, model.cluster_centers_, 3)[1][..., 0], model.labels_)
    labels = model.labels_.clone()
    labels[:, -1] = -1
    assert update(x, labels, model.cluster_centers_).isfinite().all()
stream, narrow = current_stream(x.device), x[..., :37]
islands = torch.randn(2, 700, 290, device="cuda") + 100 * torch.randn(2, 2, 290, device="cuda").repeat(1, 350, 1)
islands[:, ::3] = torch.randn(2, 234, 290, device="cuda")  # and rows that are not crowded, whose bounds hold
centroids = islands[:, :300].clone()
pruned = Assigner(Points(islands), centroids, exact=True, prune=True)
for moved in range(3):
    centroids[:, moved] += 0.1
    assert torch.equal(pruned.run(), assign(islands, centroids))
assert torch.equal(assign(islands, centroids[:, :60]), nearest(islands, centroids[:, :60], 2)[1][..., 0])
expected, stream.slow_float64 = assign(narrow, narrow[:, :9]), True
for capability in sorted(
    {(7, 5), min(stream.capability, (8, 9)), (10, 0) if stream.shared_limit > 200_000 else (7, 5)}
):
    stream.capability = capability
    assert torch.equal(assign(x, model.cluster_centers_), model.labels_)
    assert torch.equal(assign(narrow, narrow[:, :9]), expected)
KMeans(5, max_iter=1).fit(x, sample_weight=torch.rand(n, device="cuda"))
KMeans(300, max_iter=1).fit(torch.randn(2, 20_001, 5, device="cuda"))  # k-means++ on a coreset
KMeans(40, max_iter=6, tol=None).fit(torch.randn(2, 9001, 130, device="cuda").half())  # sums that follow moved rows
