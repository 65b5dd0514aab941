"""One module for each command. `configure` adds its options and imports little; `main` returns the exit status."""

import shlex
import sys
from pathlib import Path


def refuse(message: str) -> int:
    """For bad input, when nothing has started."""
    print(f"kernelproof: {message}", file=sys.stderr)
    return 2


def refuse_without_lab(error: ModuleNotFoundError) -> int:
    return refuse(f"this command needs {error.name}, of the `lab` extra. Install that with:\n  {lab_install_command()}")


def lab_install_command() -> str:
    """For this interpreter, in which pip takes the name to mean the copy that is already installed."""
    checkout = Path(__file__).resolve().parents[3]
    wanted = ["--editable", f"{checkout}[lab]"] if (checkout / "src" / "kernelproof").is_dir() else ["kernelproof[lab]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
