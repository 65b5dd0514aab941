"""Checks the notebooks' parameters before anything is measured, and lists those that leave the paper's set-up."""

from pathlib import Path

from kernelproof.lab import Run
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.releases import checked_folder
from kernelproof.lab.datasets import inspect_corpus

WINDOWS, PROMPT_CHARACTERS = 16, 384  # the authors'

_MOST = {
    "characters": 10**8,
    "chat_tokens": 2**22,
    "document_characters": 10**8,
    "length": 2**22,
    "lengths": 2**24,
    "megabytes": 10**5,
    "new_tokens": 1023,  # GPT-2 has 1,024 positions
    "processes": 1000,
    "prompt_characters": 10**5,
    "prompts": 10**5,
    "text_bytes": 10**8,
    "text_characters": 10**6,
    "texts": 10**7,
    "windows": 1000,
}
_HOST_COPIES = 8  # of a bulk text, at least: its forms are timed in turn, and the lists are made anew for each call
_DEPARTURES = {  # the paper's value, and the note for any other
    "characters": (None, "at most {:,} characters of each text"),
    "prompt_characters": (PROMPT_CHARACTERS, f"prompts of {{:,}} characters, not {PROMPT_CHARACTERS}"),
    "text_bytes": (None, "a text of {:,} bytes"),
    "windows": (WINDOWS, f"up to {{:,}} windows at each length, not {WINDOWS}"),
}


def check(run: Run) -> None:
    """Takes whichever of the study's parameters this notebook has. `vocabularies.gpt2` takes the cut length."""
    for name, value in run.parameters.items():
        if value is None:
            continue
        if name in _MOST:
            run.require_positive(name)
            if (largest := max(value) if isinstance(value, list) else value) > _MOST[name]:
                raise ValueError(f"{name}: must be at most {_MOST[name]:,}, got {largest:,}")
        if name in _DEPARTURES and value != _DEPARTURES[name][0]:
            run.depart(_DEPARTURES[name][1].format(value))
        if name == "authors_code":
            checked_folder(value)
        elif name == "megabytes" and "document_characters" in run.parameters:  # otherwise it is repeated on the card
            if value > (most := host_bytes() / _HOST_COPIES / 1e6):
                raise ValueError(f"megabytes: {value:,g} would run out of memory: this host has room for {most:,.0f}")
        elif name == "multilingual":
            inspect_corpus(value, name)
        elif name == "rank_files" and not Path(value).expanduser().is_dir():
            raise ValueError(f"rank_files: there is no folder {value}")
