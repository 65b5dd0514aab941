"""Where things live, and the labels that name a run."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelproof.gpu.card import card_of
from kernelproof.gpu.driver import memory_bandwidth
from kernelproof.lab.claims.register import Register, load_register
from kernelproof.lab.names import suggestion

REFERENCE = "reference-h100"
RECORDED = {REFERENCE: "H100", "reference-h200": "H200"}  # the labels that git tracks, with their cards
PROFILES = ("quick", "lean", "full")
FULL_BANDWIDTH = 1.5e12  # bytes per second from which a card gets the full profile: an A100's
SCORECARD = "00_scorecard"
# Only in a wheel, where setup.py puts the notebooks, claims, sweeps and recorded runs, laid out as in a checkout.
BUNDLE = Path(__file__).resolve().parents[1] / "bundle"

_CLAIMS = Path("data", "claims.toml")
_RESULTS = Path("data", "results")
_NOTEBOOKS = "[0-9]*.ipynb"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


@dataclass(frozen=True)
class Project:
    """The folder that results and figures are written into: a checkout or, with an installed package, any folder.

    What such a folder lacks of the notebooks, the claims and the recorded run is read from the package.
    Nothing is written there, since `resolve_label` then refuses the recorded runs' labels.

    Parameters
    ----------
    root : pathlib.Path
        The folder. `Project.find()` gives the one that the commands use.

    Examples
    --------
    >>> Project.find().claims.name
    'claims.toml'
    """

    root: Path

    @classmethod
    def find(cls) -> "Project":
        """KERNELPROOF_ROOT, else the project around the working directory, else the checkout or that directory."""
        if chosen := os.environ.get("KERNELPROOF_ROOT"):
            root = Path(chosen).expanduser().resolve()
            if not root.is_dir():
                raise FileNotFoundError(f"KERNELPROOF_ROOT: there is no folder {root}")
        else:
            around = (folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / _CLAIMS).is_file())
            root = next(around, None) or _default_root()
        if root.is_relative_to(BUNDLE.parent):
            raise PermissionError(f"{root} is inside the kernelproof package: work in a folder of your own")
        if not (project := cls(root)).claims.is_file():
            raise FileNotFoundError(
                "data/claims.toml not found: work inside a checkout, or point KERNELPROOF_ROOT at one"
            )
        return project

    @property
    def uses_bundle(self) -> bool:
        return BUNDLE.is_dir() and not (self.root / "src" / "kernelproof").is_dir()

    @property
    def claims(self) -> Path:
        return self._home(_CLAIMS) / _CLAIMS

    def sweep_file(self, path: Path) -> Path:
        """A path such as sweeps/tlx.yaml: from the working directory, or else one of the project's own."""
        own = self._home(path) / path
        return own if path.parent.name == "sweeps" and not path.exists() and own.is_file() else path

    def published(self) -> Register:
        """What its notebooks judge. A folder's own file may predate some of the packaged notebooks' claims."""
        packaged = load_register(BUNDLE / _CLAIMS).claims if self.uses_bundle else {}
        own = load_register(self.claims)
        return own._replace(claims=packaged | own.claims)

    def notebooks(self) -> list[Path]:
        """The folder's own, and the package's but for those that it replaces by name or whose claims it drops."""
        found = _notebooks_in(self.root)
        if self.uses_bundle:
            dropped = _judging_notebooks(BUNDLE / _CLAIMS) - _judging_notebooks(self.claims)
            found = {name: path for name, path in _notebooks_in(BUNDLE).items() if name not in dropped} | found
        return sorted(found.values(), key=lambda path: path.name)

    def titles(self) -> dict[str, str]:
        """Each notebook's first heading, by its name. Without one, the name stands in."""
        titles = {}
        for path in self.notebooks():
            first = ""
            with suppress(OSError, LookupError, TypeError, ValueError):
                first = "".join(json.loads(path.read_bytes())["cells"][0]["source"]).partition("\n")[0]
            titles[path.stem] = first.removeprefix("# ").replace("`", "") if first.startswith("# ") else path.stem
        return titles

    def labels(self) -> list[str]:
        """The labels that have results, in alphabetical order."""
        names = {*RECORDED, *(path.name for path in (self.root / _RESULTS).glob("*") if _NAME.fullmatch(path.name))}
        return sorted(filter(self.manifests, names))

    def manifests(self, label: str) -> list[Path]:
        """Of what was measured, which the scorecard and an unfinished save are not."""
        found = self.results(label).glob("*/manifest.json")
        return [path for path in found if path.parent.name != SCORECARD and not path.parent.match(".*.new")]

    def newest_record(self, notebook: str) -> str:
        """The recorded label under which this notebook ran last."""

        def created(label: str) -> str:
            manifest = self.results(label) / notebook / "manifest.json"
            return str(json.loads(manifest.read_bytes())["created"]) if manifest.is_file() else ""

        return max(RECORDED, key=created)

    def no_results(self, label: str) -> str:
        """What to tell someone who looks at a label that has none."""
        known = self.labels()
        others = f"These have some: {', '.join(known)}" if known else "`kernelproof run` makes them"
        return " ".join(filter(None, [f"no results under the label {label}.", suggestion(label, known), others]))

    def results(self, label: str) -> Path:
        return self._home_of_run(label) / _RESULTS / label

    def figures(self, label: str) -> Path:
        return self._home_of_run(label) / "figures" / label

    def runs(self, label: str) -> Path:
        return self.root / "runs" / check_name("label", label)

    def _home(self, part: Path) -> Path:
        return BUNDLE if self.uses_bundle and not (self.root / part).exists() else self.root

    def _home_of_run(self, label: str) -> Path:
        """Figures are read from the same place as the results that they show."""
        return self._home(_RESULTS / label) if check_name("label", label) in RECORDED else self.root


def _default_root() -> Path:
    """The checkout that this package is part of, or for an installed package the working directory."""
    if not BUNDLE.is_dir():
        return BUNDLE.parents[2]
    here = Path.cwd()
    in_a_notebook = here.name in ("notebooks", "my-notebooks") and any(here.glob(_NOTEBOOKS))
    return here.parent if in_a_notebook else here  # Jupyter starts a kernel beside its notebook


def _notebooks_in(root: Path) -> dict[str, Path]:
    return {path.stem: path for path in (root / "notebooks").glob(_NOTEBOOKS)}


def _judging_notebooks(claims: Path) -> set[str]:
    return load_register(claims).notebooks


def check_name(what: str, name: str) -> str:
    """Labels, tables and figures become file names. Lower case only, since some file systems ignore case."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{what}: {name!r} must be 1 to 64 lower-case letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return name


def resolve_profile(profile: str | None, device: torch.device) -> str:
    """The default follows the card's reported speed, and not a measured one, so that every run of it gets one label."""
    if profile is None:
        if device.type != "cuda":
            return "quick"
        return "full" if memory_bandwidth(device.index) >= FULL_BANDWIDTH else "lean"
    if profile not in PROFILES:
        raise ValueError(f"profile: expected quick, lean or full, got {profile!r}")
    return profile


def resolve_label(label: str | None, profile: str, device: torch.device) -> str:
    """The label that a run writes under."""
    if label in RECORDED and Project.find().uses_bundle:
        raise ValueError(f"label: {label} is a recorded run, which only a checkout can replace; choose another")
    card = card_of(device) if device.type == "cuda" else None
    if label in RECORDED and card and card.emulated:
        raise ValueError(f"label: {label} is a real card's record, and this is {card.name}; choose another")
    if label is not None:
        return check_name("label", label)
    return f"{card_nickname(card.name) if card else 'cpu'}-{profile}"


def card_nickname(name: str) -> str:
    """'NVIDIA H100 80GB HBM3' is 'h100'; 'NVIDIA GeForce RTX 4070 Ti' is 'rtx4070ti'. An emulation is kept."""
    real, emulating, lesser = name.lower().partition(" emulating ")
    model = re.search(r"\b([rg]tx )?[a-z]*\d\w*( ti\b)?( super\b)?", real)
    parts = model[0] if model else "gpu", emulating, *lesser.split(" with ")
    return "-".join(re.sub("[ _]", "", part) for part in parts if part)
