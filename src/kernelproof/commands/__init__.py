"""One module for each command. `configure` adds its options and imports little; `main` returns the exit status."""

import sys


def refuse(message: str) -> int:
    """For bad input, when nothing has started."""
    print(f"kernelproof: {message}", file=sys.stderr)
    return 2


def refuse_without_lab(error: ModuleNotFoundError) -> int:
    return refuse(f'the notebooks need {error.name}. Run `pip install ".[lab]"` in the checkout.')
