"""Names as people type them: a part stands for the whole, and a misspelt one is answered with the nearest."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def hint(name: str, known: Collection[str], lead: str = "It has") -> str:
    """The nearest known name, or else all of them after `lead`."""
    return suggestion(name, known) or f"{lead}: {', '.join(known)}."


def matching(pattern: str, notebooks: Sequence[str]) -> list[str]:
    """The names that contain `pattern`; at least one."""
    wanted = Path(pattern).stem
    if matches := fnmatch.filter(notebooks, f"*{wanted}*"):
        return matches
    endings = {"_".join(name.split("_")[start:]) for name in notebooks for start in range(name.count("_") + 1)}
    nearest = suggestion(wanted, sorted(endings))
    raise ValueError(f"{pattern}: no notebook matches. {nearest} ".rstrip() + f" There are: {', '.join(notebooks)}")


def only(patterns: Sequence[str], notebooks: Sequence[str]) -> list[str]:
    """What `--only` leaves, in order: the names that contain a pattern, or without one, all."""
    try:
        chosen = {name for pattern in patterns for name in matching(pattern, notebooks)}
    except ValueError as error:
        raise ValueError(f"--only {error}") from None
    return [name for name in notebooks if name in chosen or not patterns]
