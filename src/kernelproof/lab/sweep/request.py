"""A sweep as the user wrote it, on the command line or in a file, before it is checked against the notebook."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelproof.lab.parameters import Quoted, Written, split

MOST_POINTS = 1000
SETTINGS = ("notebook", "profile", "label", "name", "table")


@dataclass(frozen=True)
class Request:
    notebook: str
    grid: dict[str, list[Written]] = field(default_factory=dict)
    parameters: dict[str, Written] = field(default_factory=dict)
    profile: str | None = None
    label: str | None = None
    name: str | None = None
    table: str | None = None
    homes: dict[str, Path] = field(default_factory=dict)  # for each parameter that a file sets, that file's folder

    def with_options(
        self, grid: Sequence[str] = (), given: Sequence[tuple[str, str]] = (), **settings: str | None
    ) -> "Request":
        """With the command line's `--grid NAME=A,B` and `-p NAME VALUE`, which win over what a file says."""
        axes: dict[str, list[Written]] = {}
        for option in grid:
            name, equals, text = map(str.strip, option.partition("="))
            if not name or not equals:
                raise ValueError(f"--grid {option}: expected NAME=A,B,C, with no space unless it is all in quotes")
            if name in axes:
                raise ValueError(f"--grid {name}: given twice; list all its values once")
            axes[name] = axis(f"--grid {name}", text)
        fixed: dict[str, Written] = dict(given)
        return replace(
            self,
            grid={name: values for name, values in self.grid.items() if name not in fixed} | axes,
            parameters={name: value for name, value in self.parameters.items() if name not in axes} | fixed,
            homes={name: home for name, home in self.homes.items() if name not in axes and name not in fixed},
            **{key: value for key, value in settings.items() if value is not None},  # type: ignore[arg-type]
        )


def axis(where: str, text: str) -> list[Written]:
    """The values in `a,b,c` or `[1,2],[3,4]`."""
    values = split(text)
    if any(not value and not isinstance(value, Quoted) for value in values):
        raise ValueError(f"{where}: a value is missing in {text!r}")
    return list(values)
