"""The files that a parameter's value names."""

import os

from kernelproof.lab.datasets import TEXT_PARAMETERS, file_and_options
from kernelproof.lab.vectors import VECTORS_PARAMETER, file_and_choice


def file_and_suffix(name: str, value: str) -> tuple[str, str]:
    """The path, with `~` expanded, and what follows it in `reviews.csv:field=body` or `data.npz:train`."""
    if name in TEXT_PARAMETERS:
        file, options = file_and_options(value)
        return str(file), "".join(f":{key}={option}" for key, option in options.items())
    if name == VECTORS_PARAMETER:
        file, choice = file_and_choice(value)
        return str(file), f":{choice}" if choice else ""
    return os.path.expanduser(value), ""  # noqa: PTH111 (any text)
