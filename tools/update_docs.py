"""Rewrite the generated blocks of README.md and docs/ from the recorded run.

A block lies between the lines `<!-- generated: MODULE.FUNCTION ARGUMENTS -->` and `<!-- end generated -->`.
Its text is what that function in doc_blocks/ returns.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from doc_blocks.record import Record

from kernelproof._utils.io import atomic_write
from kernelproof.lab.project import Project

START, END = "<!-- generated:", "<!-- end generated -->"
BLOCK = re.compile(rf"^({START} ([^\n]+?) -->)\n.*?^{END}$", re.DOTALL | re.MULTILINE)


def updated(text: str, record: Record) -> str:
    def fill(block: re.Match[str]) -> str:
        name, *arguments = block[2].split()
        module, _, function = name.partition(".")
        try:
            content = getattr(import_module(f"doc_blocks.{module}"), function)(record, *arguments)
        except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"block {block[2]}: {type(error).__name__}: {error}") from None
        return f"{block[1]}\n\n{content.strip()}\n\n{END}"

    # Or a block without its end would swallow the prose up to the next block's.
    if len(re.findall(f"^(?:{START}|{END})", text, re.MULTILINE)) != 2 * len(BLOCK.findall(text)):
        raise ValueError(f"each `{START} … -->` needs an `{END}`, both on lines of their own")
    return BLOCK.sub(fill, text)


def stale_pages(root: Path) -> dict[Path, str]:
    """The pages that differ from the recorded run, each with the text that it should have."""
    record, stale = Record(Project(root)), {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        try:
            if (wanted := updated(text, record)) != text:
                stale[page] = wanted
        except ValueError as error:
            raise ValueError(f"{page.name}: {error}") from None
    return stale


def main(root: Path, argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="./run_all.sh docs", description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and exit with 1 if a page is stale")
    options = parser.parse_args(argv)
    try:
        stale = stale_pages(root)
    except ValueError as error:
        print(f"No page was changed. {error}", file=sys.stderr)
        return 2
    for page, text in stale.items():
        if not options.check:
            with atomic_write(page) as file:
                file.write(text.encode())
        print("Stale:" if options.check else "Updated:", page.relative_to(root))
    return int(options.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parents[1]))
