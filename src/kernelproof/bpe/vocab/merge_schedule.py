"""Level scheduling of merges: one level's merges can be applied in parallel, with the same result as one by one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelproof.bpe.vocab.merges import Merge


def chains(merges: Sequence[Merge]) -> Iterator[list[Merge]]:
    """Each merge, best first, with the better ones that wait for its token and so follow it at once.

    Training gives chains of one. Llama 3, which joins two vocabularies, has some longer ones.
    """
    to_be_made = {merge.merged for merge in merges}
    waiting: defaultdict[int, list[Merge]] = defaultdict(list)
    for best in merges:
        chain, ready = [], [best]
        for merge in ready:
            if missing := to_be_made.intersection(merge[:2]):
                waiting[missing.pop()].append(merge)
            else:
                chain.append(merge)
                to_be_made.remove(merge.merged)
                ready += waiting.pop(merge.merged, [])
        if chain:
            yield chain


def schedule_levels(merges: Sequence[Merge]) -> list[int]:
    """The level of each merge, given best first.

    Two merges commute unless one uses the other's token, or one's left token is the other's right, so that they can
    compete for it. A chain's level is one above every earlier chain that it does not commute with.
    """
    made: defaultdict[int, int] = defaultdict(int)
    used_left: defaultdict[int, int] = defaultdict(int)
    used_right: defaultdict[int, int] = defaultdict(int)
    for chain in chains(merges):
        level = 1 + max(max(made[left], made[right], used_right[left], used_left[right]) for left, right, _ in chain)
        for left, right, merged in chain:
            made[merged] = level
            used_left[left] = max(used_left[left], level)
            used_right[right] = max(used_right[right], level)
    return [made[merge.merged] for merge in merges]
