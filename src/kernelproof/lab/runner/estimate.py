"""How long a run should take, scaled from recorded runs by the card's memory bandwidth and the host's cores."""

from collections.abc import Sequence
from typing import NamedTuple

_BANDWIDTH, _CORES = 3350e9, 16  # of the H100 and its host
_LEAN_CORES = 2  # the lean runs shared those cores, twelve at once
_START = 7  # seconds that any notebook takes there, to start a kernel, import and draw
_CORES_EXPONENT = 1 / 3  # assumed: most of the host's work is serial, so an eighth of the cores only doubles it


class Timed(NamedTuple):
    total: int
    on_card: int  # the part of that which is in stored samples of GPU work


class Seconds(NamedTuple):
    full: Timed | None  # between manifests in data/results, from the H200's run where that compiled everything anew
    lean: Timed  # on an H100 emulating sm_89 with 7 GB. Sharing the card inflated `on_card`, so it is at most full's
    cpu_quick: int  # on two AMD EPYC cores


# The scorecard has no recorded time in full, and counts as a start.
_RECORDED = {
    "00_scorecard": Seconds(Timed(7, 0), Timed(10, 0), 7),
    "01_hardware_limits": Seconds(Timed(12, 1), Timed(12, 1), 7),
    "02_build_bpe": Seconds(None, Timed(37, 2), 11),
    "03_build_kmeans": Seconds(None, Timed(29, 1), 8),
    "04_build_tbe": Seconds(None, Timed(48, 2), 9),
    "05_build_lce": Seconds(None, Timed(32, 0), 8),
    "10_bpe_parity": Seconds(Timed(13, 0), Timed(25, 0), 15),
    "11_bpe_latency": Seconds(Timed(89, 9), Timed(42, 2), 19),
    "12_bpe_time_breakdown": Seconds(Timed(31, 3), Timed(23, 2), 11),
    "13_bpe_generation": Seconds(Timed(14, 0), Timed(18, 0), 19),
    "14_bpe_throughput": Seconds(Timed(41, 5), Timed(59, 5), 21),
    "15_bpe_vocabularies": Seconds(Timed(205, 5), Timed(27, 1), 11),
    "16_bpe_first_input": Seconds(Timed(201, 0), Timed(25, 0), 10),
    "17_bpe_corpus": Seconds(Timed(49, 0), Timed(40, 0), 16),
    "20_kmeans_exactness": Seconds(Timed(63, 0), Timed(49, 0), 7),
    "21_kmeans_assign": Seconds(Timed(51, 6), Timed(23, 1), 8),
    "22_kmeans_update": Seconds(Timed(18, 4), Timed(23, 2), 5),
    "23_kmeans_end_to_end": Seconds(Timed(163, 14), Timed(37, 4), 11),
    "24_kmeans_first_result": Seconds(Timed(36, 2), Timed(55, 0), 7),
    "25_kmeans_out_of_core": Seconds(Timed(82, 13), Timed(63, 13), 15),
    "26_kmeans_whole_fits": Seconds(
        Timed(146, 76), Timed(49, 0), 21
    ),  # lean is assumed to be 20's, which compiles as much
    "30_tbe_forward": Seconds(Timed(135, 2), Timed(116, 0), 8),
    "31_tbe_backward": Seconds(Timed(80, 3), Timed(47, 1), 7),
    "32_tbe_overheads": Seconds(Timed(24, 3), Timed(35, 2), 7),
    "33_tbe_training": Seconds(Timed(26, 0), Timed(18, 0), 8),
    "34_tbe_step": Seconds(Timed(51, 12), Timed(58, 5), 10),
    "40_lce_ladder": Seconds(Timed(52, 4), Timed(53, 4), 8),
    "41_lce_warp_specialization": Seconds(Timed(9, 1), Timed(13, 0), 5),
    "42_lce_service": Seconds(Timed(6, 2), Timed(16, 1), 7),
    "50_pipeline": Seconds(None, Timed(24, 0), 11),
}


def seconds(notebook: str, profile: str, bandwidth: float | None, cores: int) -> float | None:
    """`bandwidth` is in bytes per second, and None without a GPU. The answer is None if nothing like it is recorded."""
    if not (recorded := _RECORDED.get(notebook)) or bandwidth == 0:
        return None
    if bandwidth is None:
        return None if profile == "full" else recorded.cpu_quick
    if profile == "full" and recorded.full:
        timed, its_cores = recorded.full, _CORES
        on_host = max(_START, timed.total - timed.on_card)
    else:  # also for quick, and for a notebook that has no full run
        timed, its_cores = recorded.lean, _LEAN_CORES
        on_host = timed.total
    return on_host * (its_cores / min(cores, _CORES)) ** _CORES_EXPONENT + timed.on_card * _BANDWIDTH / bandwidth


def describe(notebooks: Sequence[str], profile: str, bandwidth: float | None, cores: int) -> str:
    """A line for the terminal, or nothing if none of these notebooks has an estimate."""
    each = {name: seconds(name, profile, bandwidth, cores) for name in notebooks}
    if not (total := sum(filter(None, each.values()))):
        return ""
    length = f"{round(total / 60)} min" if total >= 90 else f"{max(10, round(total, -1)):.0f} s"
    unknown = ", ".join(name for name, found in each.items() if found is None)
    source = "a run on two AMD EPYC cores"
    if bandwidth is not None:
        runs = "runs on an H100 and an H200" if profile == "full" else "lean runs on an H100 emulating sm_89"
        source = f"{runs}, scaled to {bandwidth / 1e9:,.0f} GB/s and {cores} cores"
    return (
        f"Expected time: about {length}{f', not counting {unknown}' * bool(unknown)}. "
        f"That is an estimate for the default parameters, without downloads, from {source}."
    )
