"""What a kernel can tell of the program that sends it cells."""

from typing import Any

from IPython import get_ipython


def request() -> dict[str, Any]:
    """The message that asked a Jupyter kernel for this cell; empty elsewhere."""
    shell = get_ipython()
    return (shell.get_parent() or {}) if hasattr(shell, "get_parent") else {}


def by_hand() -> bool:
    """True in a cell that a person started. Such a front end offers the kernel input(); papermill does not."""
    return bool(request().get("content", {}).get("allow_stdin"))


def in_batch() -> bool:
    """True in a kernel that a program such as papermill has started for one pass through one notebook."""
    return bool(request()) and not by_hand()
