"""What an export is asked for: labels, notebooks, formats. A name that does not exist is refused with the nearest."""

import difflib
import fnmatch
from collections.abc import Collection, Sequence
from pathlib import Path

from kernelproof.lab.project import REFERENCE, Project
from kernelproof.lab.results import MANIFEST


def one_of(option: str, given: str, known: Collection[str]) -> str:
    if given in known:
        return given
    nearest = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise ValueError(f"{option}: there is no {given!r}. {hint}There are: {', '.join(known)}.")


def labels(project: Project) -> list[str]:
    """Those with results, the most recently written first and the recorded run last."""

    def written(label: str) -> float:
        return max(path.stat().st_mtime for path in project.results(label).glob(f"*/{MANIFEST}"))

    found = sorted(project.labels(), key=lambda label: (label == REFERENCE, -written(label)))
    if not found:
        raise FileNotFoundError("there are no results yet: `kernelproof run` makes them")
    return found


def notebooks(patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """Those whose names contain a pattern, as in `kernelproof run --only`; without one, all."""
    chosen = set() if patterns else set(known)
    for pattern in patterns:
        chosen.update(fnmatch.filter(known, f"*{Path(pattern).stem}*") or [one_of("--only", pattern, known)])
    return [name for name in known if name in chosen]
