"""Programs that turn a file into shards."""

from collections.abc import Callable

from kernelproof.lab import Provider, style
from kernelproof.studies.gputok.experiments import streaming_process
from kernelproof.studies.gputok.workloads import PLAIN, Text


class ShardWriter(Provider):
    """Turns a file into shards. `program` runs in a fresh interpreter, so its module should import little."""

    program: Callable[..., Callable[[], object]]
    host_copies = 0  # the memory that it takes beyond a fixed amount, in multiples of the file's size


class OursToShards(ShardWriter):
    name, program = style.OURS, staticmethod(streaming_process.ours)


class GigatokenWholeFile(ShardWriter):
    name, requires = f"{style.GIGATOKEN}, whole file", ("gigatoken",)
    program = staticmethod(streaming_process.gigatoken_whole)
    host_copies = 3  # the text, and its ids in parts and joined


class GigatokenInParts(ShardWriter):
    name, requires = f"{style.GIGATOKEN}, in parts", ("gigatoken",)
    program = staticmethod(streaming_process.gigatoken_in_parts)

    def supports(self, workload: Text) -> bool:
        return workload.kind == PLAIN
