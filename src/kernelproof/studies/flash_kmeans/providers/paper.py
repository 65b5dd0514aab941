"""The authors' release, and the standard assignment and update that the paper sets beside it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelproof.gpu import card
from kernelproof.lab import Unavailable, style
from kernelproof.lab.bench import releases
from kernelproof.lab.results import provenance
from kernelproof.studies.flash_kmeans import cards, cold_start
from kernelproof.studies.flash_kmeans.parameters import Tile
from kernelproof.studies.flash_kmeans.providers.base import Call, Fit, KMeansProvider, Lloyd


class FlashKMeans(KMeansProvider):
    """The authors' release, through its Triton modules: its top level falls back to torch without a word.

    `tile` replaces those parts of its heuristic's choice in every assignment. A fit is refused beyond `widest`, as its
    update holds 256 whole rows in registers.
    """

    name, requires, needs_gpu = f"{style.DESIGN} (flash-kmeans)", (("flash_kmeans", "flash-kmeans"),), True
    cold_import: Callable[..., cold_start.Calls] = staticmethod(cold_start.import_flash_kmeans)
    config: dict[str, int] | None = None  # in place of the heuristic's tile sizes in the assignment

    def __init__(self, name: str | None = None, *, tile: Tile | None = None, widest: int = 512, **options: Any) -> None:
        super().__init__(name, **options)
        self.tile, self._widest = tile, widest

    def load(self, device: torch.device) -> None:
        self.code = f"{releases.AUTHORS} (flash-kmeans {provenance.version('flash-kmeans') or 'of unknown version'})"
        self._assignment = import_module("flash_kmeans.assign_euclid_triton")
        self._assign = self._assignment.euclid_assign_triton
        self._updates = import_module("flash_kmeans.centroid_update_triton")
        self._loop = import_module("flash_kmeans.kmeans_triton_impl")
        cards.hold_to_card(self._assignment, device)
        self.departures = cards.departures("the release", self._assignment, device)
        if card.card_of(device).emulated:
            self.cold_import = partial(self.cold_import, adapt=partial(cards.hold_to_card, device=device))

    def assign(self, x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2), c.float().square().sum(2)  # in the dtypes that its own loop uses
        config = self._tiled(x, c) or self.config
        return lambda: self._assign(x, c, x_norms, c_sq=c_norms, config=config)

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._updates.triton_centroid_update_sorted_euclid(x, labels, c)

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        if x.shape[2] > self._widest:
            raise Unavailable("was not run, as its update takes long to compile at this width")
        with self._at_tile(self._loop):
            labels, centres, done = self._loop.batch_kmeans_Euclid(x, start.shape[1], iterations, -1.0, start)
        return Fit(centres, labels, done)

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        large, options = import_module("flash_kmeans.kmeans_large"), {"init_centroids": start, "device": start.device}

        def fit(iterations: int) -> Fit:
            torch.cuda.synchronize()  # its streams do not wait for the current one
            with self._at_tile(large):
                labels, centres = large.kmeans_largeN(x, len(start), iterations, -1.0, **options)
            return Fit(centres[None], labels[None], iterations)

        return fit

    def _tiled(self, x: Tensor, c: Tensor) -> dict[str, int] | None:
        """As a `config`, which it launches as it is. Given the same as keywords, it may shrink them."""
        return self.tile and cold_start.heuristic_config(self._assignment, x, c) | self.tile.config()

    def _at_tile(self, loop: Any) -> AbstractContextManager[Any]:
        """Its loops take no tile, so they are given an assignment that has one."""
        if not self.tile:
            return nullcontext()

        def assign(x: Tensor, c: Tensor, *arguments: Any, **options: Any) -> Tensor:
            return self._assign(x, c, *arguments, **options, config=self._tiled(x, c))

        return patch.object(loop, "euclid_assign_triton", assign)


class Autotuned(FlashKMeans):
    """The release with its autotuner in place of its heuristic. `most_configs` cuts the search short."""

    name, autotunes = f"{style.DESIGN}, autotuned", True

    def __init__(self, most_configs: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.cold_import = partial(cold_start.import_flash_kmeans, autotune=True, most_configs=most_configs)


class AtomicScatter(FlashKMeans):
    """The paper's baseline for the update, from the authors' release."""

    name = style.ATOMIC

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._updates.triton_centroid_update_euclid(x, labels, c)


class MaterialisedInRelease(FlashKMeans):
    """The release's own assignment in torch. It makes the matrix in blocks, and keeps a band of it in fp32."""

    name, timed_alone = f"{style.MATERIALISED}, the release's", True

    def assign(self, x: Tensor, c: Tensor) -> Call:
        in_torch = import_module("flash_kmeans.torch_fallback").euclid_assign_torch_native_chunked
        return partial(in_torch, x, c, x.square().sum(2))


class Materialised(KMeansProvider):
    """The textbook formula in torch, with a pass over N×K for each step, as in the authors' benchmark script."""

    name, timed_alone, code = style.MATERIALISED, True, releases.REBUILD

    def assign(self, x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2, keepdim=True), c.square().sum(2).unsqueeze(1)
        return lambda: torch.argmin((x_norms + c_norms - 2 * torch.bmm(x, c.mT)).clamp_(min=0), dim=2)


class MaterialisedOnce(KMeansProvider):
    """A tighter baseline, which writes the matrix once and reads it once.

    |x|² changes no argmin, and |c|² joins the product as one more dimension, padded to eight for the tensor cores.
    """

    name, timed_alone = f"{style.MATERIALISED}, fewest passes", True

    def assign(self, x: Tensor, c: Tensor) -> Call:
        padding = (0, -(x.shape[2] + 1) % 8)
        rows = pad(pad(x, (0, 1), value=1), padding)
        columns = pad(torch.cat([-2 * c, c.square().sum(2, keepdim=True)], 2), padding).mT
        return lambda: torch.bmm(rows, columns).argmin(2)
