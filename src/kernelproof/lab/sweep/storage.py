"""Which folder a sweep is stored in, so that it never takes the place of another."""

from itertools import count

from kernelproof.lab.results import Results
from kernelproof.lab.results.saving import try_load
from kernelproof.lab.results.store import read_folder
from kernelproof.lab.sweep.layout import NAME, OK, is_sweep
from kernelproof.lab.sweep.plan import Sweep


def folder_for(sweep: Sweep, results: Results, *, resume: bool) -> str:
    """The last of NAME, NAME-2, NAME-3... whose sweep this one repeats or, with `resume`, grows. Else the next."""
    home, chosen = sweep.project.results(sweep.label), None
    names = (sweep.folder if number == 1 else f"{sweep.folder}-{number}" for number in count(1))
    while read_folder(home / (name := next(names))):
        if (earlier := try_load(home / name)) and is_sweep(earlier) and _covers(results, earlier, resume):
            chosen = name
    return chosen or name


def _covers(new: Results, earlier: Results, resume: bool) -> bool:
    """A point's name is a hash of all its parameters and its profile."""
    now, before = new.manifest[NAME], earlier.manifest[NAME]
    if now["notebook"] != before["notebook"] or not (resume or set(now["points"]) == set(before["points"])):
        return False
    same = now["tables"] == before["tables"] and set(before["hardware"]) <= set(now["hardware"])
    return not _measured(earlier) or (same and _measured(earlier) <= _measured(new))


def _measured(results: Results) -> set[str]:
    table = results.tables[NAME]
    return {results.manifest[NAME]["points"][number - 1] for number in table.loc[table["status"] == OK, "point"]}
