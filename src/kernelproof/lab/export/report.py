"""One HTML page that needs no network and no script: the verdicts and figures of several labels, side by side."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jinja2
from PIL import Image
from tqdm import tqdm

from kernelproof.lab.claims import scorecard
from kernelproof.lab.claims.findings import CHIPS, plain_verdict
from kernelproof.lab.claims.register import Claim, Target, load_register
from kernelproof.lab.export import specs
from kernelproof.lab.export.workers import Failure, spread
from kernelproof.lab.plotting import canvas, images
from kernelproof.lab.project import SCORECARD, Project
from kernelproof.lab.results import Results

_CANVAS = replace(canvas.STYLES["paper"], dpi=170, height=float("inf"))  # its type reads well at half a screen
_OVERVIEW = "overview"  # the scorecard's other figure is a table, which the page has as text


class Picture(NamedTuple):
    source: str  # a data URI
    width: int
    height: int
    note: str = ""


class Evidence(NamedTuple):
    """A figure, after the claims that it shows."""

    name: str
    claims: list[Claim]
    pictures: dict[str, Picture | str]  # by label; text says why there is none


@dataclass(frozen=True)
class Section:
    notebook: str
    title: str
    absent: dict[str, str]  # by label, the reason
    figures: list[Evidence]
    targets: list[Target]
    provenance: dict[str, dict[str, str]]  # by label


def build(project: Project, labels: Sequence[str]) -> tuple[str, list[str]]:
    """The page, and what it had to leave out because it failed or could not be read."""
    claims, targets = load_register(project.claims)
    stored = {label: specs.load(project, label) for label in labels}
    declared = {
        (label, notebook, name): spec
        for label, notebooks in stored.items()
        for notebook, results in notebooks.items()
        if isinstance(results, Results)
        for name, spec in specs.figures(project, label, notebook).items()
        if notebook != SCORECARD or name == _OVERVIEW
    }
    rows = {
        label: {row["id"]: row for table in card.tables.values() for row in table.to_dict("records")}
        for label in labels
        if isinstance(card := stored[label][SCORECARD], Results)
    }
    pictures, problems = _draw(stored, declared)
    judging = {entry.notebook for entries in (claims, targets) for entry in entries.values()}
    notebooks, titles = sorted(judging.union(*stored.values()) - {SCORECARD}), _titles(project)
    sections = []
    for notebook in notebooks:
        found = {label: stored[label].get(notebook, scorecard.not_run(notebook)) for label in labels}
        absent = {label: reason for label, reason in found.items() if isinstance(reason, str)}
        problems += [f"{label}: {why}" for label, why in absent.items() if why != scorecard.not_run(notebook)]
        shown = {name: spec.claims for (_, of, name), spec in declared.items() if of == notebook} or {"": ()}
        figure_of = {key: name for name, keys in shown.items() for key in keys}
        own = [(figure_of.get(c.id, next(iter(shown))), c) for c in claims.values() if c.notebook == notebook]
        figures = [Evidence(n, [c for at, c in own if at == n], pictures.get((notebook, n), {})) for n in shown]
        sections.append(
            Section(
                notebook,
                titles.get(notebook, notebook),
                absent,
                figures,
                [target for target in targets.values() if target.notebook == notebook],
                {label: _provenance(results) for label, results in found.items() if isinstance(results, Results)},
            )
        )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelproof.lab.export", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html").render(
        labels=labels,
        claims=list(claims.values()),
        targets=list(targets.values()),
        rows=rows,
        shade=lambda verdict: CHIPS[plain_verdict(verdict)],
        overviews=pictures.get((SCORECARD, _OVERVIEW), {}),
        sections=sections,
        machines={
            label: list(dict.fromkeys(s.provenance[label]["Hardware"] for s in sections if label in s.provenance))
            for label in labels
        },
    )
    return page, problems


def _draw(
    stored: Mapping[str, Mapping[str, Results | str]], declared: Mapping[tuple[str, str, str], specs.FigureSpec]
) -> tuple[dict[tuple[str, str], dict[str, Picture | str]], list[str]]:
    """By notebook and figure, then by label; and the failures."""
    jobs = {
        (label, notebook, name): partial(spec.pages, results, _CANVAS, lambda figure: _embed(images.png(figure)))
        for (label, notebook, name), spec in declared.items()
        if isinstance(results := stored[label][notebook], Results)
    }
    pictures: dict[tuple[str, str], dict[str, Picture | str]] = {}
    problems = []
    progress = tqdm(spread(list(jobs.values())), "figures", len(jobs), leave=False, disable=None)
    for (label, notebook, name), drawn in zip(jobs, progress, strict=True):
        by_label = pictures.setdefault((notebook, name), {})
        if not isinstance(drawn, Failure):
            by_label[label] = drawn[0] if drawn else "This machine measured nothing for this figure."
            continue
        spec = declared[label, notebook, name]
        by_label[label] = f"This figure could not be drawn: {drawn.cause}"
        with suppress(OSError):  # a damaged PNG
            if spec.png:
                by_label[label] = _embed(spec.png.read_bytes(), f"Stored PNG, not redrawn: {drawn.cause}.")
        if not spec.is_png_only:
            problems.append(f"{label}: {notebook}/{name}: {drawn.cause}")
    return pictures, problems


def _embed(png: bytes, note: str = "") -> Picture:
    """With a palette, a chart takes a third of the bytes."""
    file = io.BytesIO()
    with Image.open(io.BytesIO(png)) as image:
        image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png")
        return Picture(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", *image.size, note)


def _titles(project: Project) -> dict[str, str]:
    titles = {}
    for path in project.notebooks():
        try:
            first = "".join(json.loads(path.read_bytes())["cells"][0]["source"]).partition("\n")[0]
        except (OSError, LookupError, TypeError, ValueError):  # the file's name will do
            continue
        if first.startswith("# "):
            titles[path.stem] = first.removeprefix("# ").replace("`", "")
    return titles


def _provenance(results: Results) -> dict[str, str]:
    manifest, gpu = results.manifest, results.manifest["gpu"] or {}

    def listed(fields: Any) -> str:
        if not isinstance(fields, dict):
            return str(fields or "")
        return "; ".join(f"{name} {value}" for name, value in fields.items() if value is not None)

    data = manifest.get("data")
    if isinstance(data, dict):
        data = {name: f"({listed(facts)})" for name, facts in data.items()}
    when = manifest["created"][:16].replace("T", " ")
    facts = {
        "Hardware": results.hardware,
        "Run": f"{when} UTC, {manifest.get('profile')} profile, seed {manifest.get('seed')}",
        "Commit": manifest.get("commit") or "unknown",
        "Source SHA-256": manifest.get("source_sha256"),
        "Driver": {"version": gpu.get("driver"), "CUDA": gpu.get("driver_cuda"), "torch's CUDA": gpu.get("torch_cuda")},
        "Threads": manifest.get("threads"),
        "Parameters": manifest.get("parameters"),
        "Data": data,
        "Fallbacks": " ".join(results.fallbacks).replace("Note: ", ""),
        "Packages": manifest.get("packages"),
        "Missing peers": manifest.get("missing_peers"),
    }
    if (left_out := results.tables.get("left_out")) is not None:
        facts["Left out"] = "; ".join(", ".join(map(str, row)) for row in left_out.itertuples(index=False))
    return {name: text for name, value in facts.items() if (text := listed(value))}
