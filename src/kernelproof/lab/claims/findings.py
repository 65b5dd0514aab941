"""What a notebook found about a claim, and the table row with its verdict and conditions."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelproof.lab.bench.releases import AUTHORS, REBUILD
from kernelproof.lab.bench.stats import Estimate
from kernelproof.lab.claims.register import CLOSE, FAILS, HOLDS, NOT_TESTED, WEAKER, Claim

# Blue against orange and red-orange, which colour-blind readers can tell apart; the word is always there too.
CHIPS = {HOLDS: "#A9D4F2", CLOSE: "#DDEEF0", WEAKER: "#FBE3A6", FAILS: "#F5B99B", NOT_TESTED: "#E8E8E8"}
OTHER_CARD = "run on "  # starts the departure that names the card
REAL_BINARIES = "under emulation, cuBLAS and other binaries keep the real card's instructions"
_BEST_CASE_CAME_LATER = [  # the first release timed fewer baselines or cases for these
    f"flash_kmeans.{name}" for name in ("assign_speedup", "atomic_skewed", "out_of_core", "out_of_core_400m")
]
_NEEDS_THE_RELEASE = "needs the authors' code, since a rebuild cannot show whether their output is right"


@dataclass(frozen=True)
class Finding:
    """Only measurements are stored; the verdict is computed from claims.toml whenever it is shown."""

    design: Estimate | None = None  # the published design on this machine: what a claim's verdict is about
    ours: Estimate | None = None  # our kernel
    reason: str = ""  # why there is no verdict
    departures: tuple[str, ...] = ()  # after the card, the main one comes first
    code: str = ""  # what ran as the design
    out_of: int | None = None  # the denominator of the design's count
    span: tuple[float, float] | None = None  # the range of the cases, of which `design` is the best

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"design": _to_json(self.design), "ours": _to_json(self.ours)}

    @classmethod
    def from_json(cls, claim_id: str, fields: dict[str, Any]) -> "Finding":
        design, ours = _from_json(fields["design"]), _from_json(fields["ours"])
        code = str(fields.get("code", _code_in_first_release(claim_id)))
        out_of = int(fields["out_of"]) if fields.get("out_of") else None
        span = (float(fields["span"][0]), float(fields["span"][1])) if fields.get("span") else None
        departures = (*fields["departures"],)
        if design and "code" not in fields and claim_id in _BEST_CASE_CAME_LATER:
            departures = ("an earlier protocol, which missed the claim's best case", *departures)
        return cls(design, ours, fields["reason"], departures, code, out_of, span)


def claim_row(claim: Claim, finding: Finding, card: str = "") -> dict[str, str]:
    on_rebuild = finding.code.startswith(REBUILD)
    lacks_release = claim.authors_code_only and not finding.code.startswith(AUTHORS)
    if finding.design and (lacks_release or (on_rebuild and claim.rule == "equality")):
        finding = replace(finding, design=None, reason=_NEEDS_THE_RELEASE)
    row = {
        "claim": f"{claim.paper}: {claim.statement}",
        "published": claim.published_as,
        "published design here": "",
        "verdict": NOT_TESTED,
        "ours": claim.show(finding.ours) if finding.ours else "",
        "code and card": "",
        "main departure": "",
        "reason": finding.reason,
        "departures": "; ".join(note.replace("; ", ", ") for note in finding.departures),  # so they split again
    }
    if design := finding.design:
        marks = ["rebuild"] * on_rebuild + ["borderline"] * claim.is_borderline(design)
        row["verdict"] = claim.verdict(design) + (f" ({', '.join(marks)})" if marks else "")
        row["published design here"] = claim.show(design, finding.out_of, finding.span)
        where = card if not card or claim.hardware in card else f"{card}, not the paper's {claim.hardware}"
        row["code and card"] = " on ".join(filter(None, [finding.code, where]))
        row["main departure"] = next((note for note in finding.departures if not note.startswith(OTHER_CARD)), "")
    return row


def conditions(row: dict[Any, Any]) -> str:
    """What must travel with a row's verdict. A scorecard stored by the first release has none."""
    return "; ".join(filter(None, [row.get("code and card"), row.get("main departure")]))


def plain_verdict(verdict: str) -> str:
    """Without "(rebuild, borderline)": a key of CHIPS."""
    return verdict.partition("(")[0].strip()


def _code_in_first_release(claim_id: str) -> str:
    """It stored no `code`. Only Flash-KMeans ran as released, and its standard assignment was ours."""
    paper = claim_id.partition(".")[0]
    if paper in ("gputok", "fbtriton", "tlx") or claim_id == "flash_kmeans.matrix_traffic":
        return REBUILD
    return f"{AUTHORS} (flash-kmeans)" if paper == "flash_kmeans" else ""


def _to_json(estimate: Estimate | None) -> dict[str, float | str] | None:
    """JSON has no infinity, so that is spelt "inf"."""
    if estimate is None:
        return None
    return {name: str(x) if abs(x) == float("inf") else x for name, x in estimate._asdict().items()}


def _from_json(fields: dict[str, float | str] | None) -> Estimate | None:
    return Estimate(**{name: float(x) for name, x in fields.items()}) if fields else None
