"""Keeps the reason why a contender, or a whole case, was left out of a comparison."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pandas as pd
import torch

from kernelproof.lab import display, style
from kernelproof.lab.run import Run

T = TypeVar("T")

THE_DATA = "the data"


class Roster:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._reasons: dict[tuple[str, str], str] = {}  # by name and case; no case stands for all
        if run.on_gpu:
            torch.cuda.set_device(run.device)  # the peers launch on the current GPU

    def introduce(self, taking_part: Iterable[str]) -> str:
        absent = [f"Left out: {name} {reason}." for (name, case), reason in self._reasons.items() if not case]
        return "\n".join([f"Taking part: {'; '.join(taking_part)}.", *absent])

    def choose(self, *, cpu: T, quick: T, full: T) -> T:
        """A workload for a machine without a GPU, and for each profile with one."""
        return self.run.pick(quick=quick, full=full) if self.run.on_gpu else cpu

    def attempt(self, name: str, case: object, action: Callable[..., T], *arguments: Any) -> T | None:
        """`action(*arguments)`, or None with the reason kept. Our own code is excused only for a lack of memory."""
        self._reasons.pop((name, str(case)), None)
        try:
            return action(*arguments)
        except (torch.OutOfMemoryError, MemoryError):
            reason = "ran out of memory"
        except Exception as error:  # a peer's compiler or bindings can raise anything
            if name == THE_DATA or name.startswith(style.OURS):
                raise
            reason = describe(error)
        self.leave_out(name, case, reason)
        self.release()
        return None

    def leave_out(self, name: str, case: object, reason: str) -> None:
        self._reasons[name, str(case)] = reason

    def release(self) -> None:
        """Hand torch's cached blocks back, since FAISS and cuML cannot draw on them."""
        if self.run.on_gpu:
            torch.cuda.empty_cache()

    def reason(self, case: object, *names: str) -> str:
        """Why these contenders have no figure for this case."""
        found = [
            f"{name} {reason}" + (f" at {where}" if where else "")
            for (name, where), reason in self._reasons.items()
            if name in (*names, THE_DATA) and where in ("", str(case))
        ]
        return "; ".join(found) or f"this run's profile or parameters leave out {case}"

    def show_left_out(self) -> None:
        """Store and show everything that could not be measured."""
        rows = [(name, case or "all", reason) for (name, case), reason in self._reasons.items()]
        table = self.run.add_table("left_out", pd.DataFrame(rows, columns=["left out", "case", "reason"]))
        if rows:
            display.table(table)

    def _require(self, module: str, package: str) -> None:
        if not (peer := self.run.peer(module, package)):
            raise ImportError(f"needs {package}, which {peer.reason.removeprefix(package).strip()}")


def describe(error: Exception) -> str:
    """A reason that follows a contender's name. Results are shared, so it keeps no folder names."""
    message = re.sub(r"(?<![\w.])(/[^\s/]+)+/", "", str(error).strip().partition("\n")[0])[:160]
    if isinstance(error, ImportError) and message.startswith("needs "):
        return message
    return f"failed with {type(error).__name__}" + (f" ({message})" if message else "")
