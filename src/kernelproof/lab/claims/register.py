"""The published claims and our comparisons with peers, and the rules that turn a measurement into a verdict."""

import math
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernelproof.lab.bench.stats import Estimate

HOLDS, WEAKER, FAILS, NOT_TESTED = "holds", "weaker", "fails", "not tested"
ENOUGH = 0.8  # the part of a published effect that counts as reproducing it


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Rule(NamedTuple):
    """Each test takes (measured, published). A value that neither holds nor fails is weaker."""

    holds: Callable[[float, float], bool]
    fails: Callable[[float, float], bool]
    show: Callable[[float], str]

    def grade(self, measured: float, published: float) -> str:
        if self.fails(measured, published):
            return FAILS
        return HOLDS if self.holds(measured, published) else WEAKER


RULES = {
    "equality": Rule(lambda x, p: x == 0, lambda x, p: x != 0, number),
    "speed-up": Rule(lambda x, p: x >= ENOUGH * p, lambda x, p: x <= 1, lambda x: f"{number(x)}×"),
    "gain": Rule(lambda x, p: x - 1 >= ENOUGH * (p - 1), lambda x, p: x <= 1, lambda x: f"{x - 1:+.1%}"),
    "share": Rule(lambda x, p: x >= ENOUGH * p, lambda x, p: x <= (1 - ENOUGH) * p, lambda x: f"{x:.1%}"),
    "at-most": Rule(lambda x, p: abs(x) < p, lambda x, p: abs(x) >= p, lambda x: f"{x:.2%}"),
    "break-even": Rule(lambda x, p: x <= p / ENOUGH, lambda x, p: math.isinf(x), number),
    "bottleneck": Rule(lambda x, p: x <= p / ENOUGH, lambda x, p: x * (1 - ENOUGH) >= p, number),
}


@dataclass(frozen=True)
class Claim:
    id: str
    paper: str
    source: str
    hardware: str
    statement: str
    workload: str
    notebook: str
    rule: str
    published: float
    published_as: str  # the figure in the paper's own terms
    unit: str = ""
    published_ms: Sequence[float] = ()  # the two times behind a published ratio: before and after

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}, got {self.rule!r}")
        if not isinstance(self.published, int | float):
            raise ValueError(f"published must be a number, got {self.published!r}")

    def verdict(self, measured: Estimate) -> str:
        # A rule on a magnitude turns at zero, so both ends can fail while the values between them hold.
        nearest_zero = min(max(0.0, measured.low), measured.high)
        verdict, *others = (RULES[self.rule].grade(value, self.published) for value in (*measured, nearest_zero))
        return verdict if set(others) == {verdict} else f"{verdict} (borderline)"

    def show(self, measured: Estimate) -> str:
        """Infinity and an interval from zero are how `break_even` says that the crossing lies outside its range."""
        value, low, high = ("never" if math.isinf(x) else RULES[self.rule].show(x) for x in measured)
        text = value if math.isinf(measured.value) else f"{value} {self.unit}".strip()
        if measured.low == 0 < measured.value == measured.high < math.inf:
            return f"≤ {text}"
        return text if low == high else f"{text} [{low}, {high}]"


@dataclass(frozen=True)
class Comparison:
    """Which rows of a notebook's table set our kernel beside its peers. docs/method.md describes the fields."""

    id: str
    work: str
    notebook: str
    table: str = "samples"
    where: Mapping[str, Any] = field(default_factory=dict)
    by: Sequence[str] = ()
    ours: str = "kernelproof"
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    of: str = "seconds"
    per: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind = {"where": dict, "rename": dict, "by": list, "exclude": list}.get(name, str)
            if value != () and not isinstance(value, kind):
                raise ValueError(f"{name} must be a {kind.__name__}, got {value!r}")
        if not all(isinstance(name, str) for name in (*self.by, *self.exclude, *self.rename.values())):
            raise ValueError("by, exclude and rename must hold text")
        if "seconds" not in self.of and (self.per or "bytes" not in self.of):
            raise ValueError(f"of must name a column of seconds or, without per, of bytes; got {self.of!r}")


class Register(NamedTuple):
    claims: dict[str, Claim]
    comparisons: dict[str, Comparison]
    notebooks: set[str]  # all that the file names


def load_register(path: Path) -> Register:
    """Read claims.toml. An id is GROUP.NAME. A claim inherits its paper's fields, and a comparison its library's."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path.name}: {error}") from None
    papers = document.get("papers", {})
    claims = {
        f"{paper}.{name}": _entry(Claim, f"{paper}.{name}", papers.get(paper, {}) | fields)
        for paper, entries in document.get("claims", {}).items()
        for name, fields in entries.items()
    }
    comparisons = {}
    for library, entries in document.get("comparisons", {}).items():
        shared = {key: value for key, value in entries.items() if key in ("where", "rename") or type(value) is not dict}
        for name in (name for name in entries if name not in shared):
            comparisons[f"{library}.{name}"] = _entry(Comparison, f"{library}.{name}", shared | entries[name])
    # Earlier releases' [targets.*] are not shown, but still keep their notebooks in a reader's project.
    retired = (target.get("notebook") for group in document.get("targets", {}).values() for target in group.values())
    notebooks = {*(claim.notebook for claim in claims.values()), *(c.notebook for c in comparisons.values()), *retired}
    return Register(claims, comparisons, notebooks - {None})


Entry = TypeVar("Entry", Claim, Comparison)


def _entry(kind: type[Entry], key: str, fields: dict[str, Any]) -> Entry:
    try:
        return kind(id=key, **fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"claims.toml, {key}: {error}") from None
