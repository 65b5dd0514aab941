"""How long a run should take, scaled from recorded runs by the card's memory bandwidth and the host's cores."""

from collections.abc import Sequence
from typing import NamedTuple

_BANDWIDTH, _CORES = 3350e9, 16  # of the H100 and its host
_START = 7  # seconds that any notebook takes there, to start a kernel, import and draw
# Two assumptions, since only the full profile and 16 cores have been recorded with a GPU.
_SHARE_OF_FULL = 1 / 4  # of the work beyond that, in the lean and quick profiles
_CORES_EXPONENT = 1 / 3  # most of the host's work is serial, so an eighth of the cores only doubles it


class Seconds(NamedTuple):
    full: int  # between manifests in data/results, from the H200's run where that compiled everything anew
    on_card: int  # the part of that which is in stored samples of GPU work
    cpu_quick: int  # on two AMD EPYC cores


# No time is recorded for notebooks 02 to 05 and 50, which count twice their time on the CPU, or for the scorecard.
_RECORDED = {
    "00_scorecard": Seconds(7, 0, 7),
    "01_hardware_limits": Seconds(12, 1, 7),
    "02_build_bpe": Seconds(22, 0, 11),
    "03_build_kmeans": Seconds(16, 0, 8),
    "04_build_tbe": Seconds(18, 0, 9),
    "05_build_lce": Seconds(16, 0, 8),
    "10_bpe_parity": Seconds(13, 0, 15),
    "11_bpe_latency": Seconds(89, 9, 19),
    "12_bpe_time_breakdown": Seconds(31, 3, 11),
    "13_bpe_generation": Seconds(14, 0, 19),
    "14_bpe_throughput": Seconds(41, 5, 21),
    "15_bpe_vocabularies": Seconds(62, 2, 11),
    "16_bpe_first_input": Seconds(68, 0, 10),
    "17_bpe_corpus": Seconds(49, 0, 16),
    "20_kmeans_exactness": Seconds(63, 0, 7),
    "21_kmeans_assign": Seconds(51, 6, 8),
    "22_kmeans_update": Seconds(18, 4, 5),
    "23_kmeans_end_to_end": Seconds(163, 14, 11),
    "24_kmeans_first_result": Seconds(36, 2, 7),
    "25_kmeans_out_of_core": Seconds(82, 13, 15),
    "30_tbe_forward": Seconds(135, 2, 8),
    "31_tbe_backward": Seconds(80, 3, 7),
    "32_tbe_overheads": Seconds(24, 3, 7),
    "33_tbe_training": Seconds(26, 0, 8),
    "34_tbe_step": Seconds(51, 12, 10),
    "40_lce_ladder": Seconds(52, 4, 8),
    "41_lce_warp_specialization": Seconds(9, 1, 5),
    "42_lce_service": Seconds(6, 2, 7),
    "50_pipeline": Seconds(22, 0, 11),
}


def seconds(notebook: str, profile: str, bandwidth: float | None, cores: int) -> float | None:
    """`bandwidth` is in bytes per second, and None without a GPU. The answer is None if nothing like it is recorded."""
    if not (recorded := _RECORDED.get(notebook)) or bandwidth == 0:
        return None
    if bandwidth is None:
        return None if profile == "full" else recorded.cpu_quick
    share = 1 if profile == "full" else _SHARE_OF_FULL
    on_host = _START + share * max(0, recorded.full - recorded.on_card - _START)
    return on_host * max(1, _CORES / cores) ** _CORES_EXPONENT + share * recorded.on_card * _BANDWIDTH / bandwidth


def describe(notebooks: Sequence[str], profile: str, bandwidth: float | None, cores: int) -> str:
    """A line for the terminal, or nothing if none of these notebooks has an estimate."""
    each = {name: seconds(name, profile, bandwidth, cores) for name in notebooks}
    if not (total := sum(filter(None, each.values()))):
        return ""
    length = f"{round(total / 60)} min" if total >= 90 else f"{max(10, round(total, -1)):.0f} s"
    unknown = ", ".join(name for name, found in each.items() if found is None)
    source = "a run on two AMD EPYC cores"
    if bandwidth is not None:
        source = (
            f"full runs on an H100 and an H200, scaled to this profile, {bandwidth / 1e9:,.0f} GB/s and {cores} cores"
        )
    return (
        f"Expected time: about {length}{f', not counting {unknown}' * bool(unknown)}. "
        f"That is an estimate for the default parameters, without downloads, from {source}."
    )
