"""Every workload that the notebooks time, at the full profile's size, and how one is scaled to fit.

A segment is the run of equal indices that sorting makes of one row's lookups. Stored names call it a run.
"""

import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from kernelproof.bpe import Tokenizer
from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Run, Suite, Workload
from kernelproof.lab.bench import sizing
from kernelproof.lab.validation import DTYPES, errors_of
from kernelproof.studies.fbtriton.footprint import Budget

SCALED = " (scaled)"
MOST_HALVINGS = 8
THRESHOLD = 256  # the segment length from which the design splits


class Limits(NamedTuple):
    table_bytes: int
    elements: int  # the looked-up and pooled numbers of one batch, which bound its time and everyone's scratch memory
    tables: int | None = None  # on a CPU, each costs several calls to torch


@dataclass(frozen=True)
class Bags(Workload):
    """Tables, and the recipe for a batch of bags. Indices are uniform unless a field says otherwise."""

    name: str
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    bags: tuple[int, ...]  # each table's mean bag length
    batch: int
    skew: float = 0.0  # Zipf's exponent
    segments: tuple[int, int] | None = None  # the least and the greatest segment length: lookups per row that is used
    text: bool = False  # bags are windows of the corpus: tokens for even tables, bigrams for odd ones
    ragged: bool = False  # bag lengths are uniform from zero to twice the mean
    weighted: bool = False
    dtype: torch.dtype = torch.float16  # of the tables
    own: bool = False  # the reader's parameters chose it
    recorded: tuple[torch.Tensor, ...] = field(default=(), compare=False, repr=False)  # a batch, in place of a recipe
    uncut: "Bags | None" = field(default=None, compare=False, repr=False)  # what it was, if it was cut to fit

    def __str__(self) -> str:
        return self.name

    @classmethod
    def alike(cls, name: str, *, tables: int, rows: int, width: int, bag: int, **others: Any) -> "Bags":
        return cls(name, (rows,) * tables, (width,) * tables, (bag,) * tables, **others)

    @property
    def tables(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.widths, strict=True))

    @property
    def table_bytes(self) -> int:
        return self.dtype.itemsize * sum(rows * width for rows, width in self.tables)

    @property
    def output_bytes(self) -> int:
        return 4 * self.batch * sum(self.widths)

    @property
    def lookups(self) -> int:
        return self.batch * sum(self.bags)

    @property
    def longest_bag(self) -> int:
        return int(self.recorded[1].diff().max()) if self.recorded else max(self.bags) * (1 + self.ragged)

    @property
    def elements(self) -> int:
        """A narrow row counts as 128 wide, since its lookup must still be sorted; an output is held several times."""
        return self.batch * sum(
            bag * max(width, 128) + 8 * width for bag, width in zip(self.bags, self.widths, strict=True)
        )

    def within(self, limits: Limits) -> "Bags":
        """Halves the batch and the largest tables until they fit. Small tables keep their size."""
        kept = slice(limits.tables)
        fitted = replace(self, rows=self.rows[kept], widths=self.widths[kept], bags=self.bags[kept])
        while fitted.table_bytes > limits.table_bytes and (most := max(fitted.rows) // 2):
            fitted = replace(fitted, rows=tuple(min(rows, most) for rows in fitted.rows))
        while fitted.batch > 1 and (fitted.elements > limits.elements or fitted._lacks_rows()):
            fitted = replace(fitted, batch=fitted.batch // 2)
        return fitted

    def scaled(self, limits: Limits) -> "Bags":
        """`within`, under another name if anything changed, so that it is never taken for the full-size workload."""
        fitted = self.within(limits)
        return self if fitted == self else replace(fitted, name=self.name + SCALED)

    def cuts(self, fixed: Collection[str] = ()) -> Iterator["Bags"]:
        """Itself, then ever smaller ones. `fixed` may name "tables", "rows" and "batch".

        Tables go first, since each one that stays keeps its batch, its segment lengths and its share of repeated rows.
        Then the batch and the largest tables are halved together, which keeps the lookups per row.
        """
        yield (cut := self)
        count, fewest = len(self.rows), max(2, len(set(self.widths)))
        by_size = sorted(range(count), key=lambda table: (self.widths[table], self.bags[table], self.rows[table]))
        for tables in range(count - 1, count if "tables" in fixed else fewest - 1, -1):
            # Evenly spaced by size, to keep the mix. Tables of text alternate, so they stay in their order.
            kept = (
                range(tables) if self.text else sorted(by_size[n * (count - 1) // (tables - 1)] for n in range(tables))
            )
            rows, widths, bags = (tuple(sizes[n] for n in kept) for sizes in (self.rows, self.widths, self.bags))
            yield (cut := replace(self, rows=rows, widths=widths, bags=bags, uncut=self))
        for _ in range(MOST_HALVINGS):
            most = max(cut.rows) if "rows" in fixed else ceil_div(max(cut.rows), 2)
            batch = cut.batch if "batch" in fixed else ceil_div(cut.batch, 2)
            cut = replace(cut, rows=tuple(min(rows, most) for rows in cut.rows), batch=batch, uncut=self)
            if not cut._lacks_rows():
                yield cut

    def _lacks_rows(self) -> bool:
        return self.segments is not None and self.batch * max(self.bags) > self.segments[0] * min(self.rows)


UNIFORM = Bags.alike("uniform, bag 20", tables=32, rows=1_000_000, width=128, bag=20, batch=8192)
ZIPF = replace(UNIFORM, name="Zipf 1.15, bag 20", skew=1.15)
SINGLE = replace(UNIFORM, name="uniform, bag 1", bags=(1,) * 32)
HOT = Bags.alike("runs near 100", tables=8, rows=20_000, width=128, bag=64, batch=32_768)
BASELINES = (UNIFORM, ZIPF, SINGLE, HOT)

# From torchrec's pull request 4548. How its indices and bag lengths are spread is our choice.
WHOLE_SHARD = Bags(
    "66-table shard",
    rows=(
        13164873, 13164873, 1000, 49537, 13164873, 13164873, 13164873, 13164873, 61791, 524757, 7685380, 51920, 1000,
        13164873, 500000, 19327, 72993, 5000, 13164873, 132058, 773, 294, 679, 195677, 13164873, 80855, 16992630, 5000,
        189056, 5000, 8000000, 102, 113, 600741, 5000, 29325, 285698, 1005371, 50000, 30726, 607, 308, 591, 621, 727,
        648, 390, 449, 678, 708, 726, 581, 137, 100, 100, 728, 328, 724, 429, 570, 192, 5000, 511788, 2, 2, 2,
    ),
    widths=(*[128] * 26, 64, *[128] * 13, *[8] * 21, 128, 128, 4, 4, 4),
    bags=(
        120, 86, 86, 83, 77, 77, 70, 47, 43, 34, 24, 22, 20, 15, 11, 11, 8, 7, 7, 7, 5, 5, 5, 5, 5, 4, 5, 3, 2,
        *[1] * 11, *[5] * 21, *[1] * 5,
    ),
    batch=294_912,
    skew=1.05,
    ragged=True,
)  # fmt: skip
SHARD = replace(WHOLE_SHARD.within(Limits(table_bytes=4 << 30, elements=2 << 30)), name="reduced 66-table shard")

VOCABULARY, BIGRAM_BUCKETS = 50_257, 1_000_003
TEXTS = tuple(
    Bags(f"tokens and bigrams, bag {bag}", (VOCABULARY, BIGRAM_BUCKETS), (128, 128), (bag, bag), batch, text=True)
    for bag, batch in ((4, 32_768), (32, 8192))
)
TRAINING = replace(TEXTS[0], name="next-token model", bags=(2, 2), batch=2048)

# The post gives this batch, 4.2 million bags, 83 million lookups, 3 million distinct rows and 125,000 lookups of the
# hottest. These rows and this exponent reproduce the last two. The width is our choice.
EXAMPLE = Bags.alike("the post's example", tables=32, rows=96_000, width=128, bag=20, batch=131_072, skew=0.91)
# None of the seeded shapes meets the post's conditions for its histogram.
SMALL_TABLE = Bags("a small table with long bags", (10**6, 10**6, 10**6, 50), (128,) * 4, (5, 5, 5, 100), EXAMPLE.batch)

_SWEPT = Bags.alike("", tables=8, rows=1_000_000, width=128, bag=32, batch=16_384)


def runs_of(lengths: Iterable[int]) -> tuple[Bags, ...]:
    return tuple(replace(_SWEPT, name=f"runs of {n:,}", segments=(n, n)) for n in lengths)


SEGMENT_LENGTHS = runs_of(sorted({3, 33, 36, 48, *(2**power for power in range(13))}))
BAND = (32, THRESHOLD)  # from FBGEMM's threshold to the design's
MIDDLE_SEGMENTS = replace(_SWEPT, name="runs of 32 to 256", segments=BAND)

TUTORIAL = Bags.alike("", tables=32, rows=200_000, width=128, bag=20, batch=8192)
TUTORIAL_INTERPRETED = Bags.alike("", tables=2, rows=16, width=32, bag=4, batch=4)

SEEDED, SEEDED_SHARDS = 64, 27
ALL_SHARDS = SEEDED_SHARDS + 3  # with the example, the small table and the 66 tables
QUICK_MEMBERS = 9  # one for each set of widths
CPU_LIMITS, QUICK_LIMITS = Limits(2 << 20, 1 << 19, tables=4), Limits(256 << 20, 1 << 27)
LEAN_MEMBERS, LEAN_SHARDS = 2, 5  # few, because each set of widths is compiled
LEAN_LENGTHS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024
LEAN_ELEMENTS = 1 << 32  # a step of about a tenth of a second at 300 GB/s
_MEMBER_LIMITS = Limits(table_bytes=2 << 30, elements=1 << 29)
_SHARD_ELEMENTS = 1 << 33  # about half the example's
_WIDEST_OUTPUT = 16_384
# Few distinct sets once rounded up to powers of two, because Triton compiles for each, and again if it is weighted.
_WIDTHS = (
    (128,), (72, 100, 124), (8,), (20, 32), (64,), (160, 256), (768, 1024), (4, 8, 64, 128), (12, 48, 200, 512),
)  # fmt: skip
_SOMETIMES_WEIGHTED = ((128,), (72, 100, 124), (20, 32), (4, 8, 64, 128), (160, 256))
_ROWS = ((10, 1e3), (1e3, 1e5), (1e5, 1e7), (1e5, 1e7), (10, 1e7))
_BAGS = ((1,), (2,), (5,), (10,), (20,), (50,), (100,), (1, 1, 3, 10, 40, 120))


def fit(run: Run, workloads: Iterable[Bags], *, for_torch: bool = True, suite: Suite | None = None) -> list[Bags]:
    """Each at the largest size that the profile and the free memory allow, for `suite` or else for every provider."""
    wanted = [for_profile(run, workload) for workload in workloads]
    if not run.on_gpu:
        return wanted
    budget, fitted = budget_of(run, for_torch=for_torch, suite=suite), []
    for workload in wanted:
        for cut in workload.cuts():
            if budget.holds(cut) and (run.profile != "lean" or cut.elements <= LEAN_ELEMENTS):
                break
        fitted.append(replace(cut, name=cut.name.removesuffix(SCALED) + SCALED) if cut.uncut else cut)
    return fitted


def for_profile(run: Run, workload: Bags) -> Bags:
    """In the run's `dtype`, and small on a CPU or in the quick profile."""
    workload = replace(workload, dtype=DTYPES[run.parameters.get("dtype") or "fp16"])
    if run.on_gpu and run.profile != "quick":
        return workload
    return workload.scaled(QUICK_LIMITS if run.on_gpu else CPU_LIMITS)


def budget_of(run: Run, *, for_torch: bool, suite: Suite | None = None) -> Budget:
    return Budget.of(run, run.parameters.get("run_threshold") or THRESHOLD, for_torch=for_torch, suite=suite)


def cut_notes(run: Run, workloads: Sequence[Bags]) -> list[str]:
    """What was cut to fit, and from what to what."""
    notes, pairs = [], [(_sizes(w), _sizes(w.uncut)) for w in workloads if w.uncut]
    for what in pairs[0][0] if pairs else ():
        if changed := [(new[what], old[what]) for new, old in pairs if new[what] != old[what]]:
            where = f"in {len(changed)} of {len(workloads)} workloads, " * (len(changed) < len(workloads))
            used, wanted = map(_span, zip(*changed, strict=True))
            note = sizing.departure(where + what, used, wanted, run.device)
            notes.append(note + " and the lean profile" * (run.profile == "lean" and not workloads[0].own))
    return notes


def family(run: Run) -> list[Bags]:
    """Many shapes at modest batch sizes, fitted to this run."""
    members = run.pick(cpu=QUICK_MEMBERS, quick=QUICK_MEMBERS, lean=LEAN_MEMBERS, full=SEEDED)
    return fit(run, [*seeded(run.seed)[:members], SHARD, *TEXTS])


def shards(run: Run, suite: Suite | None = None) -> list[Bags]:
    """What stands in for the post's 307 production shards, fitted to this run. They decide verdicts only on a GPU."""
    members = run.pick(cpu=1, quick=QUICK_MEMBERS, lean=LEAN_SHARDS, full=SEEDED_SHARDS)
    return fit(run, _shards(run.seed, members), for_torch=False, suite=suite)


def segment_sweep(run: Run, suite: Suite | None = None) -> list[Bags]:
    """Fitted to this run, without the segments that are longer than a scaled table's lookups."""
    lengths = run.pick(quick=SEGMENT_LENGTHS, lean=runs_of(LEAN_LENGTHS), full=SEGMENT_LENGTHS)
    return [w for w in fit(run, lengths, suite=suite) if w.segments and w.segments[0] <= w.batch * w.bags[0]]


def with_segments(shape: Bags, patterns: Iterable[Bags]) -> list[Bags]:
    """`shape` with each pattern's name and segments, wherever it has the lookups and the rows for them."""
    found = [replace(shape, name=pattern.name, segments=pattern.segments) for pattern in patterns]
    return [w for w in found if w.segments and w.segments[0] <= w.batch * w.bags[0] and not w._lacks_rows()]


def backward_cases(run: Run, own: Bags | None, suite: Suite | None = None) -> tuple[list[Bags], list[Bags]]:
    """The segment lengths, and the mixed ones. A workload whose own lookups decide its segments stands alone."""
    if own is None:
        return segment_sweep(run, suite), fit(run, [MIDDLE_SEGMENTS], suite=suite)
    if own.segments and (sweep := with_segments(own, SEGMENT_LENGTHS)):
        return sweep, with_segments(own, [MIDDLE_SEGMENTS])
    return [replace(own, segments=None)], []


def in_band(workload: Bags) -> bool:
    return workload.segments is not None and BAND[0] <= workload.segments[0] <= workload.segments[1] <= BAND[1]


def histogram_table(tables: Sequence[tuple[int, int]], bags: Sequence[int]) -> int | None:
    """Of the tables that meet the post's conditions for a histogram, the one with the most to read."""
    pairs = enumerate(zip(tables, bags, strict=True))
    suited = [(bag * dim, table) for table, ((rows, dim), bag) in pairs if rows <= 64 <= dim <= 128 and bag >= 64]
    return max(suited)[1] if suited else None


def token_ids(run: Run, corpus: str | None, model: str) -> torch.Tensor:
    """The corpus on the run's device, for the workloads of text."""
    with errors_of("model"):
        tokenizer = Tokenizer.from_pretrained(model, device="cpu")
    return torch.tensor(tokenizer.encode_ordinary(run.corpus(corpus).text), device=run.device)


def seeded(seed: int) -> list[Bags]:
    """Takes the widths in turn, and draws everything else independently. No configuration is picked or dropped."""
    rng = random.Random(seed)
    return [_member(number, rng) for number in range(SEEDED)]


def everything(seed: int = 0) -> list[Bags]:
    """All that the full profile times, but for the shards."""
    return [*BASELINES, *seeded(seed), SHARD, *TEXTS, *SEGMENT_LENGTHS, MIDDLE_SEGMENTS, TRAINING]


def _sizes(workload: Bags) -> dict[str, int]:
    return {
        "the number of tables": len(workload.rows),
        "the batch": workload.batch,
        "the largest table's number of rows": max(workload.rows),
    }


def _span(sizes: Sequence[int]) -> str:
    return " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))


def _shards(seed: int, members: int) -> list[Bags]:
    """The family's first members at the example's batch, each with as many of its tables as fit; and three more."""
    found = []
    for number, member in enumerate(seeded(seed)[:members], start=1):
        shard = replace(member, name=f"shard {number}", batch=EXAMPLE.batch)
        while len(shard.rows) > 1 and shard.elements > _SHARD_ELEMENTS:
            shard = replace(shard, rows=shard.rows[:-1], widths=shard.widths[:-1], bags=shard.bags[:-1])
        found.append(shard)
    return [*found, EXAMPLE, SMALL_TABLE, replace(SHARD, name="66 tables at the example's batch", batch=EXAMPLE.batch)]


def _member(number: int, rng: random.Random) -> Bags:
    widths = _WIDTHS[number % len(_WIDTHS)]
    tables = min(rng.choice((4, 8, 16, 32, 64)), _WIDEST_OUTPUT // max(widths))
    fewest, most = map(math.log, rng.choice(_ROWS))
    bags = rng.choice(_BAGS)
    return Bags(
        f"config {number + 1}",
        rows=tuple(round(math.exp(rng.uniform(fewest, most))) for _ in range(tables)),
        widths=tuple(widths[table % len(widths)] for table in range(tables)),
        bags=tuple(rng.choice(bags) for _ in range(tables)),
        batch=rng.choice((2048, 4096, 10_000, 16_384, 32_768)),
        skew=rng.choice((0.0, 0.0, 0.8, 1.05, 1.3)),
        ragged=rng.random() < 0.5,
        weighted=rng.random() < 0.5 and widths in _SOMETIMES_WEIGHTED,
    ).within(_MEMBER_LIMITS)
