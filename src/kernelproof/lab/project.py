"""Where things live, and the labels that name a run."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

REFERENCE = "reference-h100"
PROFILES = ("quick", "full")
SCORECARD = "00_scorecard"


@dataclass(frozen=True)
class Project:
    """A folder with `notebooks/` and `data/claims.toml`; results and figures are written into it."""

    root: Path

    @classmethod
    def find(cls) -> "Project":
        """KERNELPROOF_ROOT, else the project around the working directory, else the one around this package."""
        chosen = os.environ.get("KERNELPROOF_ROOT")
        candidates = [Path(chosen).resolve()] if chosen else [Path.cwd(), *Path.cwd().parents, *Path(__file__).parents]
        for project in map(cls, candidates):
            if project.claims.is_file():
                return project
        raise FileNotFoundError("data/claims.toml not found: work inside a checkout, or point KERNELPROOF_ROOT at one")

    @property
    def claims(self) -> Path:
        return self.root / "data" / "claims.toml"

    def notebooks(self) -> list[Path]:
        return sorted((self.root / "notebooks").glob("[0-9]*.ipynb"))

    def results(self, label: str) -> Path:
        return self.root / "data" / "results" / check_name("label", label)

    def figures(self, label: str) -> Path:
        return self.root / "figures" / check_name("label", label)

    def runs(self, label: str) -> Path:
        return self.root / "runs" / check_name("label", label)


def check_name(what: str, name: str) -> str:
    """Labels, tables and figures become file names. Lower case only, since some file systems ignore case."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
        raise ValueError(
            f"{what}: {name!r} must be 1 to 64 lower-case letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return name


def resolve_profile(profile: str | None, device: torch.device) -> str:
    if profile is None:
        return "full" if device.type == "cuda" else "quick"
    if profile not in PROFILES:
        raise ValueError(f"profile: expected {' or '.join(PROFILES)}, got {profile!r}")
    return profile


def resolve_label(label: str | None, profile: str, device: torch.device) -> str:
    if label is not None:
        return check_name("label", label)
    machine = card_nickname(torch.cuda.get_device_name(device)) if device.type == "cuda" else "cpu"
    return f"{machine}-{profile}"


def card_nickname(name: str) -> str:
    """'NVIDIA H100 80GB HBM3' is 'h100'; 'NVIDIA GeForce RTX 4070 Ti' is 'rtx4070ti'."""
    model = re.search(r"\b([rg]tx )?[a-z]*\d\w*( ti\b)?( super\b)?", name.lower())
    return model[0].replace(" ", "") if model else "gpu"
