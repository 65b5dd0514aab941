"""Level scheduling of merges: one level's merges can be applied in parallel, with the same result as one by one.

`merges` has a row for each, best first, with the ids of its left, right and merged tokens.
"""

import numpy as np
from numpy.typing import NDArray


def chains(merges: NDArray[np.int32]) -> NDArray[np.int64]:
    """The row that leads each merge's chain: its own, unless it waits for a worse merge's token and follows it at once.

    Training gives chains of one. Llama 3, which joins two vocabularies, has some longer ones.
    """
    left, right, merged = merges.T
    leaders, leader_of = np.arange(len(merges)), np.zeros(merges.max(initial=0) + 1, np.int64)
    while True:
        leader_of[merged] = leaders
        later = np.maximum(leaders, np.maximum(leader_of[left], leader_of[right]))
        if np.array_equal(later, leaders):
            return leaders
        leaders = later


def schedule_levels(merges: NDArray[np.int32]) -> list[int]:
    """The level of each merge.

    Two merges commute unless one uses the other's token, or one's left token is the other's right, so that they can
    compete for it. A chain's level is one above every earlier chain that it does not commute with.
    """
    leaders = chains(merges)
    order = np.argsort(leaders, kind="stable")
    ends_chain = np.diff(leaders[order], append=-1) != 0
    made, used_left, used_right = ([0] * (int(merges.max(initial=0)) + 1) for _ in range(3))
    chain, level = [], 0
    for left, right, merged, is_last in zip(*merges[order].T.tolist(), ends_chain.tolist(), strict=True):
        level = max(level, made[left], made[right], used_right[left], used_left[right])
        chain.append((left, right, merged))
        if is_last:
            level += 1
            for left, right, merged in chain:
                made[merged] = level
                used_left[left] = max(used_left[left], level)
                used_right[right] = max(used_right[right], level)
            chain, level = [], 0
    return [made[merged] for merged in merges[:, 2].tolist()]
