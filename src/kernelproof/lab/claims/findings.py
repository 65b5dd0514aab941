"""What a notebook found about a claim, and the table row with its verdict."""

from dataclasses import asdict, dataclass
from typing import Any

from kernelproof.lab.bench.stats import Estimate
from kernelproof.lab.claims.register import FAILS, HOLDS, NOT_TESTED, WEAKER, Claim

# Blue against orange and red-orange, which colour-blind readers can tell apart; the word is always there too.
CHIPS = {HOLDS: "#BFE0F5", WEAKER: "#FBE3A6", FAILS: "#F5B99B", NOT_TESTED: "#E8E8E8"}


@dataclass(frozen=True)
class Finding:
    """Only measurements are stored; the verdict is computed from claims.toml whenever it is shown."""

    design: Estimate | None = None  # the published design on this machine: what a claim's verdict is about
    ours: Estimate | None = None  # our kernel
    reason: str = ""  # why there is no verdict
    departures: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"design": _to_json(self.design), "ours": _to_json(self.ours)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Finding":
        design, ours = _from_json(fields["design"]), _from_json(fields["ours"])
        return cls(design, ours, fields["reason"], (*fields["departures"],))


def claim_row(claim: Claim, finding: Finding) -> dict[str, str]:
    return {
        "claim": f"{claim.paper}: {claim.statement}",
        "published": claim.published_as,
        "published design here": claim.show(finding.design) if finding.design else "",
        "verdict": claim.verdict(finding.design) if finding.design else NOT_TESTED,
        "ours": claim.show(finding.ours) if finding.ours else "",
        "reason": finding.reason,
        "departures": "; ".join(finding.departures),
    }


def plain_verdict(verdict: str) -> str:
    """Without "(borderline)": a key of CHIPS."""
    return verdict.removesuffix("(borderline)").strip()


def _to_json(estimate: Estimate | None) -> dict[str, float | str] | None:
    """JSON has no infinity, so that is spelt "inf"."""
    if estimate is None:
        return None
    return {name: str(x) if abs(x) == float("inf") else x for name, x in estimate._asdict().items()}


def _from_json(fields: dict[str, float | str] | None) -> Estimate | None:
    return Estimate(**{name: float(x) for name, x in fields.items()}) if fields else None
