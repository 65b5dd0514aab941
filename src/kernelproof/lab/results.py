"""One notebook's results on disk: tidy CSV tables and a JSON manifest, replaced as a whole."""

import csv
import io
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from kernelproof.lab import provenance

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_NEEDS_GUARD = ("=", "+", "-", "@", "\t", "\r", "'")  # a spreadsheet would run text that starts so as a formula


@dataclass(frozen=True)
class Results:
    manifest: dict[str, Any]
    tables: dict[str, pd.DataFrame]

    @property
    def hardware(self) -> str:
        return provenance.describe(self.manifest)

    def to_files(self) -> dict[str, bytes]:
        columns = {name: {str(c): _kind(table[c]) for c in table} for name, table in self.tables.items()}
        manifest = {"format_version": FORMAT_VERSION, **self.manifest, "tables": columns}
        files = {f"{name}.csv": _to_csv(table, columns[name]) for name, table in self.tables.items()}
        files[MANIFEST] = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
        return {name: text.encode("utf-8", "backslashreplace") for name, text in files.items()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Results":
        manifest = json.loads(files[MANIFEST])
        if manifest["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"they have format version {manifest['format_version']} and this kernelproof reads version "
                f"{FORMAT_VERSION}; update kernelproof"
            )
        tables = manifest.pop("tables").items()
        return cls(manifest, {name: _from_csv(files[f"{name}.csv"], columns) for name, columns in tables})


def load_results(folder: Path) -> Results | None:
    """The results in data/results/LABEL/NOTEBOOK, or None if that notebook has not been run."""
    files = read_folder(folder)
    try:
        return Results.from_files(files) if files else None
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read the results in {folder.parent.name}/{folder.name}: {cause}") from None


def read_folder(folder: Path) -> dict[str, bytes]:
    # A writer killed between its two renames leaves only the earlier contents, under their temporary name.
    source = folder if folder.is_dir() else _beside(folder, "old")
    return {path.name: path.read_bytes() for path in source.glob("[!.]*") if path.is_file()}


def replace_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly these files. Readers get all of the old files or all of the new."""
    new, old = _beside(folder, "new"), _beside(folder, "old")
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    for name, content in files.items():
        (new / name).write_bytes(content)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def _kind(column: pd.Series) -> str:
    kinds = {"boolean": "boolean", "integer": "integer", "floating": "number", "mixed-integer-float": "number"}
    return kinds.get(pd.api.types.infer_dtype(column, skipna=True), "text")


def _to_csv(table: pd.DataFrame, columns: dict[str, str]) -> str:
    def cell(value: Any, kind: str) -> str:
        text = "" if pd.isna(value) is True else str(value)
        return f"'{text}" if kind == "text" and text.startswith(_NEEDS_GUARD) else text

    out = io.StringIO()
    writer = csv.writer(out)  # its CRLF row ending is what makes it quote a lone CR or LF inside a cell
    writer.writerow(columns)
    writer.writerows(map(cell, row, columns.values()) for row in table.itertuples(index=False))
    return out.getvalue()


def _from_csv(content: bytes, columns: dict[str, str]) -> pd.DataFrame:
    """Types come from the manifest. Guessing them would turn "NA" into a gap and "007" into 7."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    if header != list(columns) or any(len(row) != len(header) for row in rows):
        raise ValueError(f"a table does not have the columns that the manifest lists: {', '.join(columns)}")
    return pd.DataFrame(
        {name: _parse([row[i] for row in rows], kind) for i, (name, kind) in enumerate(columns.items())}
    )


def _parse(cells: list[str], kind: str) -> pd.Series:
    if kind == "text":
        return pd.Series([cell.removeprefix("'") for cell in cells], dtype=str)
    if kind == "number":
        return pd.Series([float(cell or "nan") for cell in cells], dtype=float)
    if kind == "integer":
        return pd.Series([int(cell) if cell else None for cell in cells], dtype=int if all(cells) else "Int64")
    flags = [cell.lower() == "true" if cell else None for cell in cells]
    return pd.Series(flags, dtype=bool if all(cells) else "boolean")
