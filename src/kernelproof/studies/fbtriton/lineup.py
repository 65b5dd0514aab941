"""Who is compared on this machine, in which settings, and at what size."""

import gc
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelproof.bpe import Tokenizer
from kernelproof.lab import Run, style
from kernelproof.lab.bench.roster import Roster
from kernelproof.lab.results import provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import catalogue, layers
from kernelproof.studies.fbtriton.layers import Layer, Tables
from kernelproof.studies.fbtriton.workloads import Limits, Workload

DESIGN = f"{style.DESIGN} (rebuilt)"
DESIGN_32 = f"{style.DESIGN} (rebuilt), threshold 32"
DESIGN_EARLY_SORT = f"{style.DESIGN} (rebuilt), sort in forward"
DESIGN_SYNC = f"{style.DESIGN} (rebuilt), host waits"
OURS_DEFAULTS = f"{OURS}, defaults"
OURS_EARLY_SORT, OURS_LATE_SORT = f"{OURS}, sort in forward", f"{OURS}, sort in backward"
OURS_SYNC = f'{OURS}, "raise"'
PEERS = (FBGEMM, FBGEMM_CPU, EMBEDDING_BAG)
EVERYONE = (OURS, DESIGN, *PEERS)

Builder = Callable[[Tables, torch.device], Layer]


class Entry(NamedTuple):
    """Entries with the same builder share one layer, and so one copy of the tables."""

    build: Builder
    settings: Mapping[str, Any] = {}


ENTRIES = {
    OURS: Entry(layers.ours_like_the_peers),
    OURS_DEFAULTS: Entry(layers.ours),
    OURS_EARLY_SORT: Entry(layers.ours_like_the_peers, {"sort_in_forward": True}),
    OURS_LATE_SORT: Entry(layers.ours_like_the_peers, {"sort_in_forward": False}),
    OURS_SYNC: Entry(layers.ours_like_the_peers, {"bounds_check": "raise"}),
    DESIGN: Entry(layers.published),
    DESIGN_32: Entry(layers.published, {"threshold": 32}),
    DESIGN_EARLY_SORT: Entry(layers.published, {"sort_in_forward": True}),
    DESIGN_SYNC: Entry(layers.published, {"host_sync": True}),
    FBGEMM: Entry(layers.fbgemm),
    FBGEMM_CPU: Entry(layers.fbgemm),
    EMBEDDING_BAG: Entry(layers.embedding_bag),
}
CPU_LIMITS, QUICK_LIMITS = Limits(2 << 20, 1 << 19, tables=4), Limits(256 << 20, 1 << 27)
QUICK_MEMBERS = 9  # one for each set of widths


class Lineup(Roster):
    def __init__(self, run: Run, names: Iterable[str] = EVERYONE, fbgemm_note: str = "") -> None:
        super().__init__(run)
        self.fbgemm_note = fbgemm_note
        self.tokens: Tensor | None = None
        self.workloads: dict[str, dict[str, Any]] = {}  # rows of the tables of the same names
        self.checks: dict[tuple[str, str], dict[str, Any]] = {}
        self.waited: dict[tuple[str, str, str], bool] = {}  # for the GPU, by contender, case and work
        self._tables: Tables = ()
        self._layers: dict[Builder, Layer] = {}
        self._memory = run.machine["gpu"]["memory_bytes"] if run.on_gpu else 0
        wanted = [name for name in names if name != FBGEMM_CPU or not run.on_gpu]
        self.names = [name for name in wanted if self.attempt(name, "", self._load, name)]

    def __repr__(self) -> str:
        return self.introduce(self.names)

    def read_corpus(self, corpus: str | None, model: str) -> Tensor:
        """Its token ids, which the workloads of text are then made from."""
        ids = Tokenizer.from_pretrained(model, device="cpu").encode_ordinary(self.run.corpus(corpus).text)
        self.tokens = torch.tensor(ids, device=self.run.device)
        return self.tokens

    def fit(self, workloads: Iterable[Workload]) -> list[Workload]:
        """Scaled for the profile, and so that six copies of the tables and torch's gradient fit on the card."""
        card = Limits(self._memory // 9, self._memory // 32)
        limits = self.choose(cpu=CPU_LIMITS, quick=QUICK_LIMITS, full=card)
        return [workload.scaled(limits) for workload in workloads]

    def family(self) -> list[Workload]:
        members = self.choose(cpu=QUICK_MEMBERS, quick=QUICK_MEMBERS, full=catalogue.SEEDED)
        whole = catalogue.family(self.run.seed)
        return self.fit(whole[:members] + whole[catalogue.SEEDED :])

    @property
    def unqueued(self) -> dict[str, set[str]]:
        """By contender, the cases in which it waited for the GPU when they were last measured."""
        cases: dict[str, set[str]] = {}
        for name, case, _ in filter(self.waited.get, self.waited):
            cases.setdefault(name, set()).add(case)
        return cases

    def caveats(self, *names: str) -> list[str]:
        """What a reader of these contenders' times should know."""
        waited = [
            f"{name} waited for the GPU on {len(cases)} workload(s), so its GPU time there includes some of the host's"
            for name, cases in self.unqueued.items()
            if name in names
        ]
        return [self.fbgemm_note, *waited] if self.fbgemm_note and FBGEMM in names else waited

    def layer(self, name: str, tables: Tables) -> Layer:
        """Kept until other tables are asked for."""
        self.keep_only(tables)
        build = ENTRIES[name].build
        if build not in self._layers:
            self._layers[build] = build(tables, self.run.device)
        return self._layers[build]

    def keep_only(self, tables: Tables) -> None:
        if tables != self._tables:
            self._tables, self._layers = tables, {}
            # A layer in a reference cycle keeps its tables, but collecting after every workload would be slow.
            if self.run.on_gpu and torch.cuda.memory_allocated() > self._memory // 16:
                gc.collect()

    def _load(self, name: str) -> bool:
        if not self.run.on_gpu and (name == FBGEMM or name.startswith(DESIGN)):
            raise ImportError("needs a GPU")
        if name in (FBGEMM, FBGEMM_CPU):
            # Both packages give the same module.
            only_cpu = provenance.version("fbgemm-gpu-cpu") and not provenance.version("fbgemm-gpu")
            self._require("fbgemm_gpu", "fbgemm-gpu-cpu" if only_cpu else "fbgemm-gpu")
            if name == FBGEMM and importlib.import_module("fbgemm_gpu").__variant__ != "cuda":
                raise ImportError("needs the CUDA build of fbgemm-gpu, and another is installed")
        return True
