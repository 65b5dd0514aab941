"""What a notebook talks to: it gathers tables, findings and figures, shows them, and saves them together."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import pandas as pd
import torch
from numpy.typing import NDArray

from kernelproof.gpu.device import resolve_device
from kernelproof.lab import display, style
from kernelproof.lab.bench.peers import Peer, load_peer
from kernelproof.lab.bench.stats import Estimate
from kernelproof.lab.claims.comparisons import comparison_row
from kernelproof.lab.claims.findings import OTHER_CARD, REAL_BINARIES, Finding, claim_row
from kernelproof.lab.claims.register import Claim
from kernelproof.lab.datasets import WIKITEXT_ON_HUB, Corpus, load_corpus
from kernelproof.lab.explore import notebook_parameters, parameter_errors
from kernelproof.lab.explore.front_end import by_hand, in_batch
from kernelproof.lab.explore.progress import Progress
from kernelproof.lab.explore.reruns import Reruns
from kernelproof.lab.parameters import declared
from kernelproof.lab.plotting.pictures import Picture
from kernelproof.lab.plotting.recorded import show_recorded
from kernelproof.lab.project import RECORDED, SCORECARD, Project, check_name, resolve_label, resolve_profile
from kernelproof.lab.results import Results, inputs, provenance, saving
from kernelproof.lab.results.store import read_folder

T = TypeVar("T")

_LEAN = "the lean profile, with fewer cases and samples"
_KEEPS_THE_RECORD = "{} is a recorded run, which only `kernelproof run` replaces. Choose another label"


class Run:
    """One notebook's run. No result reaches the disk before `save`, and repeating a call replaces what it added.

    Parameters
    ----------
    notebook : str
        Names the folder of results, and chooses the claims and comparisons of claims.toml.
    profile, label, device : optional
        "quick", "lean" or "full", where results go, and where to run. By default, all three follow the machine.
    seed, **parameters
        Recorded in the manifest.

    Examples
    --------
    >>> run = Run("60_mine", label="mine")
    >>> samples = run.add_table("samples", measure(calls, samples=run.pick(quick=10, full=50)))
    >>> run.figure("speed", draw_speed)
    >>> run.judge("mine.speedup", speedup(samples, "design", over="baseline"))
    >>> run.show_verdicts()
    >>> run.save()
    """

    def __init__(
        self,
        notebook: str,
        *,
        profile: str | None = None,
        label: str | None = None,
        device: str | int | torch.device | None = None,
        seed: int = 0,
        **parameters: Any,
    ) -> None:
        self.project = Project.find()
        self.notebook = check_name("notebook", notebook)
        self.device = resolve_device(device)
        self.on_gpu = self.device.type == "cuda"
        self.profile = resolve_profile(profile, self.device)
        record = label if label and label in RECORDED and (by_hand() or self._only_looks_at(label)) else None
        self.label = record or resolve_label(label, self.profile, self.device)
        self._read_only = _KEEPS_THE_RECORD.format(record) if record else ""  # why
        if notebook == SCORECARD and not self.project.manifests(self.label):
            self._read_only = f"there are {self.project.no_results(self.label)}"
            if label is not None and not by_hand():
                raise ValueError(f"label: {self._read_only}")
        self.seed = seed
        self.parameters = parameters
        self._inputs = inputs.Watch(parameters)
        self._inputs_sha256: str | None = None  # taken when saving
        self._register = self.project.published()
        self.claims = self._register.claims
        self.machine = provenance.machine(self.device)
        self._code = {"commit": provenance.commit(self.project.root), "source_sha256": provenance.source_hash()}
        self._packages = provenance.versions()
        self._corpora: dict[str, Corpus] = {}
        self._arrays: dict[str, dict[str, Any]] = {}
        self._missing_peers: dict[str, str] = {}
        self._fallbacks: dict[str, dict[str, Any]] = {}
        self.departures: list[str] = []  # by the parameters
        self._given: set[str] = set()
        self._tables: dict[str, pd.DataFrame] = {}
        self._table_departures: dict[str, list[str]] = {}
        self._stamps: dict[str, object] = {}  # a new one whenever a table is added
        self._findings: dict[str, Finding] = {}
        self._pictures: dict[str, Picture] = {}
        self._reruns: Reruns | None = None
        if self._read_only:
            display.note(f"Note: nothing will be saved: {self._read_only}.")
        elif in_batch():  # so a second writer is refused before it measures. By hand, a kernel may idle for days
            saving.acquire_lock(self.project, self.label)

    @classmethod
    def of_notebook(cls, notebook: str, namespace: dict[str, Any]) -> "Run":
        """The run of one of the project's notebooks. `save` refuses if a parameter changes or a cell is skipped.

        Parameters
        ----------
        notebook : str
            The file's stem, as in `Run.of_notebook("60_mine", globals())`.
        namespace : dict
            Holds the parameters. Each is converted in place to the type that the parameters cell gives it.

        Returns
        -------
        Run
        """
        paths = {path.stem: path for path in Project.find().notebooks()}
        if notebook not in paths:
            raise ValueError(f"notebook: there is no notebooks/{notebook}.ipynb; elsewhere, use Run(name, ...)")
        cells = notebook_parameters.code_cells(paths[notebook])
        given = notebook_parameters.injected(namespace)
        parameter_errors.show_in_one_line({*declared(cells), *given})
        values = notebook_parameters.read(cells, namespace)
        run = cls(notebook, **values)
        run._reruns = Reruns(namespace, values, Progress(paths[notebook], namespace))
        run._given = given
        namespace.update(values)
        return run

    def __repr__(self) -> str:
        return f"{self.notebook}: {self.profile} profile, label {self.label}. {provenance.describe(self.machine)}."

    def pick(self, *, quick: T, full: T, lean: T | None = None, cpu: T | None = None) -> T:
        """The value for this run's profile, or `cpu`, if that is given, on a machine without a GPU.

        The lean profile takes `quick`, unless it has a value of its own and a GPU.
        """
        if cpu is not None and not self.on_gpu:
            return cpu
        if lean is not None and self.on_gpu and self.profile == "lean":
            return lean
        return full if self.profile == "full" else quick

    @property
    def on_turing(self) -> bool:
        """Whether the card is sm_75, real or emulated. It has no bf16, and Triton uses no tensor cores there."""
        return self.on_gpu and self.machine["gpu"].get("capability") == "7.5"

    @property
    def emulates_architecture(self) -> bool:
        """Whether the card acts as another architecture than its own, which cuBLAS and other binaries ignore."""
        return self.on_gpu and bool(self.machine["gpu"].get("emulated_architecture"))

    def require_positive(self, *names: str) -> None:
        """For parameters that count something, and may be None or a list."""
        for name in names:
            given = self.parameters[name]
            numbers = given if isinstance(given, list) else [given]
            if given is not None and not (numbers and all(0 < number < math.inf for number in numbers)):
                raise ValueError(f"{name}: must be above zero, got {given!r}")

    def corpus(self, corpus: str | os.PathLike[str] | None = None, *, role: str = "corpus") -> Corpus:
        """Load a text and record its hash. If the main one is not the paper's, every verdict here says so.

        Parameters
        ----------
        corpus : path, optional
            By default, WikiText-103's test split.
        role : str
            The parameter that named it, as in `run.corpus(chinese, role="chinese")`.

        Returns
        -------
        Corpus
        """
        loaded = self._corpora[role] = load_corpus(corpus, role)
        self.fall_back(role, loaded.note if corpus is None else "", WIKITEXT_ON_HUB)
        if role == "corpus" and corpus is not None and loaded.note:
            display.note(f"Note: {loaded.note}.")
        return loaded

    def was_given(self, parameter: str) -> bool:
        """Whether `-p` set it. What someone asked for must be loaded, and gets no fallback."""
        return parameter in self._given

    def fall_back(self, what: str, note: str, wanted: Sequence[str] = ()) -> None:
        """Say what stands in for a default input, here and in the manifest, the figures and the terminal.

        Parameters
        ----------
        what, note : str
            As in `run.fall_back("vectors", "Gaussian data stands in")`. An empty note takes that back.
        wanted : sequence of str
            The file that `fetch_from_hub` could not get, for `--resume`.
        """
        self._fallbacks.pop(what, None)
        if note:
            self._fallbacks[what] = {"note": note, "wanted": list(wanted)}
            display.note(f"Note: {note}.")

    def depart(self, *notes: str) -> None:
        """Say how the parameters leave the paper's set-up. Each verdict, comparison and figure here lists these.

        Parameters
        ----------
        *notes : str
            As in `run.depart("bf16, not fp16")`. Empty ones are dropped.
        """
        if new := [note for note in notes if note and note not in self.departures]:
            self.departures += new
            display.note(f"Away from the paper's set-up: {'; '.join(new)}.")

    def record_data(self, name: str, array: NDArray[Any]) -> None:
        """Put the hash of an array that the notebook works on in the manifest."""
        self._arrays[name] = {"sha256": hashlib.sha256(array.tobytes()).hexdigest(), "bytes": array.nbytes}

    def peer(self, module: str, package: str | None = None) -> Peer:
        """Import an optional library, and record its version or why it is missing.

        Parameters
        ----------
        module, package : str
            The names to import and, if it differs, to install, as in `run.peer("sklearn", "scikit-learn")`.

        Returns
        -------
        Peer
            False if it is missing.
        """
        peer = load_peer(module, package)
        if peer:
            self.record_package(peer.package, peer.version)
            self._missing_peers.pop(peer.package, None)
        elif self._missing_peers.get(peer.package) != peer.reason:
            self._missing_peers[peer.package] = peer.reason
            display.note(f"Left out: {peer.reason}.")
        return peer

    def record_package(self, name: str, version: str | None) -> None:
        """Put a package's version in the manifest."""
        self._packages[name] = version or "unknown"

    def add_table(
        self,
        name: str,
        table: pd.DataFrame,
        *,
        export: bool | Callable[[pd.DataFrame], pd.DataFrame] = True,
        departures: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Keep a tidy table.

        Parameters
        ----------
        name : str
        table : DataFrame
            Its index is not stored.
        export : bool or callable
            `kernelproof figures` reads this from the notebook. False leaves the table out, and a function presents it.
        departures : sequence of str
            Those that only this table has, such as workloads cut to fit. The comparisons drawn from it list them.

        Returns
        -------
        DataFrame
            `table` itself.
        """
        if any(table.index.names) or table.columns.empty or not table.columns.is_unique:
            raise ValueError(f"table {name}: needs uniquely named columns and no named index; try reset_index()")
        stored = Results.from_files(Results({}, {check_name("table", name): table}).to_files())
        self._tables[name], self._stamps[name] = stored.tables[name], object()
        self._table_departures[name] = [departures] if isinstance(departures, str) else list(departures)
        if self._reruns:
            self._reruns.warn()
        return table

    def show_sources(self, *papers: str) -> None:
        """Cite these papers of claims.toml, as in `run.show_sources("gputok")`, or else all.

        Parameters
        ----------
        *papers : str
        """
        for key, cited in self._register.papers.items():
            if key in papers or not papers:
                display.note(f"{cited.paper}: {cited.citation}.", {"Paper": cited.link, "Authors' code": cited.release})

    def show_claims(self) -> None:
        """Show what was published about this notebook's claims, and where."""
        if claims := self._own_claims().values():
            self.show_sources(*(claim.id.partition(".")[0] for claim in claims))
        rows = [(claim.statement, claim.published_as, claim.workload, claim.hardware) for claim in claims]
        display.table(pd.DataFrame(rows, columns=["claim", "published", "workload", "hardware"]))

    def judge(
        self,
        claim_id: str,
        design: Estimate | float,
        *,
        code: str = "",
        ours: Estimate | float | None = None,
        departures: Iterable[str] = (),
        out_of: int | None = None,
        span: tuple[float, float] | None = None,
    ) -> None:
        """Record the measurements of one of this notebook's claims.

        Parameters
        ----------
        claim_id : str
        design, ours : Estimate or float
            The published design's measurement, which decides the verdict, and ours to show beside it.
        code : str
            What ran as the design, as in `Provider.code`. If it starts with "our rebuild", the verdict says so.
        departures : iterable of str
            How the set-up differs from the paper's, the main one first. Another card or text is noticed without this.
        out_of : int, optional
            The denominator of the design's count.
        span : (float, float), optional
            For a claim about a best case, the lowest and the highest figure among the cases.
        """
        notes = self._departures(self._own(claim_id), departures)
        span = (float(min(span)), float(max(span))) if span else None
        out_of = int(out_of) if out_of else None
        self._findings[claim_id] = Finding(Estimate.of(design), _optional(ours), "", notes, code, out_of, span)

    def not_tested(self, claim_id: str, reason: str, *, ours: Estimate | float | None = None) -> None:
        """Say why a claim has no verdict, as in `run.not_tested("mine.speedup", "needs FAISS")`.

        Parameters
        ----------
        claim_id, reason : str
        ours : Estimate or float, optional
            Our measurement, which is shown all the same.
        """
        claim = self._own(claim_id)
        if not reason.strip():
            raise ValueError("reason: say what is missing")
        departures = () if ours is None else self._departures(claim, ())
        self._findings[claim_id] = Finding(None, _optional(ours), reason, departures)

    def show_verdicts(self) -> None:
        """Show the verdicts on this notebook's claims, then our kernel beside the best peer."""
        findings, results = self._all_findings(), self.results()
        claims = [claim_row(c, findings[key], provenance.card(self.machine)) for key, c in self._own_claims().items()]
        declared = self._register.comparisons.values()
        comparisons = [comparison_row(c, results) for c in declared if c.notebook == self.notebook]
        for rows in filter(None, (claims, comparisons)):
            display.table(pd.DataFrame(rows).drop(columns="main departure", errors="ignore"), drop_empty=True)

    def figure(self, name: str, draw: style.Draw, *, claims: Sequence[str] = ()) -> None:
        """Show a figure, and declare it for export. Without a GPU, the recorded figure of that name follows.

        Parameters
        ----------
        name : str
        draw : callable
            Takes the stored `Results`, and returns a matplotlib figure, or None if it has nothing to draw.
        claims : sequence of str
            The report shows these with this figure, and the notebook's other claims with its first.
        """
        check_name("figure", name)
        for claim_id in claims:
            self._own(claim_id)
        picture = self._pictures[name] = Picture(draw, self.results(), self._stamps)
        if picture.png:
            display.picture(picture.png)
        else:
            display.note("This machine measured nothing for this figure.")
        if not self.on_gpu and self.label not in RECORDED:
            show_recorded(self.project, self.notebook, name)

    def results(self) -> Results:
        """Everything so far, exactly as it would be read back from disk."""
        texts = {c.name: {"sha256": c.sha256, "bytes": len(c.text.encode())} for c in self._corpora.values()}
        of_tables = {name: notes for name, notes in self._table_departures.items() if notes}
        manifest = {
            "notebook": self.notebook,
            "label": self.label,
            "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **self._code,
            "profile": self.profile,
            "seed": self.seed,
            "parameters": provenance.portable(self.parameters),
            "inputs_sha256": self._inputs_sha256,
            "data": texts | self._arrays,
            **self.machine,
            "packages": self._packages,
            "missing_peers": self._missing_peers,
            "fallbacks": [self._fallbacks[what] for what in sorted(self._fallbacks)],
            **({"departures": self.departures} if self.departures else {}),
            **({"table_departures": of_tables} if of_tables else {}),
            "findings": {key: finding.to_json() for key, finding in self._all_findings().items()},
        }
        stored = Results.from_files(Results(manifest, {}).to_files())
        return Results(stored.manifest, {name: table.copy() for name, table in self._tables.items()})

    def save(self) -> None:
        """Replace this notebook's results and figures under this label.

        Those of a part of the notebook, or of two sets of parameters, are refused: with a note in JupyterLab, and
        elsewhere with an error.
        """
        if self._read_only:
            display.note(f"Not saved: {self._read_only}.")
        elif not (refusal := self._refusal()):
            self._write()
        elif by_hand():
            display.note(f"Not saved: {refusal}.")
        else:
            raise RuntimeError(f"Not saved: {refusal}.")

    def _refusal(self) -> str:
        if not self._reruns:
            return ""
        if conflict := self._reruns.conflict():
            return conflict
        made = {*(f"{name}.csv" for name in self._tables), *(f"{name}.png" for name in self._pictures)}
        folders = (home(self.label) / self.notebook for home in (self.project.results, self.project.figures))
        saved = {name for folder in folders for name in read_folder(folder)}
        if lost := sorted((self._reruns.progress.skipped_files() - made) & saved):
            return f"the cells that make {', '.join(lost)} did not run, and {self.label} has those. Use another label"
        return ""

    def _write(self) -> None:
        self._inputs_sha256 = self._inputs.sha256()
        results = self.results()
        for name, picture in self._pictures.items():  # before anything is written, since drawing may fail
            if not picture.is_current(results.manifest, self._stamps):
                self._pictures[name] = Picture(picture.draw, self.results(), self._stamps)
        pictures = {f"{name}.png": picture.png for name, picture in self._pictures.items() if picture.png}
        try:
            saving.acquire_lock(self.project, self.label)
            kept = saving.save(self.project, self.label, self.notebook, results, pictures)
        except (OSError, saving.LabelBusyError) as error:
            if not by_hand():
                raise
            display.note(f"Not saved: {error}. Nothing is lost, and running this cell again tries again.")
            return
        finally:
            saving.release_lock(self.project, self.label)
        saved = f"Saved in data/results/{self.label}/{self.notebook} and figures/{self.label}/{self.notebook}."
        earlier = f" The earlier results differ, and are kept in {kept.relative_to(self.project.root)}." if kept else ""
        display.note(saved + earlier)

    def _only_looks_at(self, label: str) -> bool:
        return self.notebook == SCORECARD and not saving.inherits_lock(self.project, label)

    def _own_claims(self) -> dict[str, Claim]:
        return {key: claim for key, claim in self.claims.items() if claim.notebook == self.notebook}

    def _own(self, key: str) -> Claim:
        own = self._own_claims()
        if key not in own:
            raise ValueError(f"claims.toml does not give {key!r} to {self.notebook}, which has: {', '.join(own)}")
        return own[key]

    def _all_findings(self) -> dict[str, Finding]:
        unmeasured = Finding(reason="the notebook did not measure it" if self.on_gpu else "needs a GPU")
        return {key: self._findings.get(key, unmeasured) for key in self._own_claims()}

    def _departures(self, claim: Claim, given: Iterable[str]) -> tuple[str, ...]:
        card = self.machine["gpu"]["name"] if self.on_gpu else "a CPU"
        known = [
            "" if claim.hardware in card else f"{OTHER_CARD}{card}, not the {claim.hardware}",
            self._corpora["corpus"].note if "corpus" in self._corpora else "",
            *self.departures,
        ]
        given = [given] if isinstance(given, str) else given
        lean = _LEAN if self.profile == "lean" else ""
        binaries = REAL_BINARIES if self.emulates_architecture else ""
        return tuple(dict.fromkeys(filter(None, [*known, *given, binaries, lean])))


def _optional(measured: Estimate | float | None) -> Estimate | None:
    return None if measured is None else Estimate.of(measured)
