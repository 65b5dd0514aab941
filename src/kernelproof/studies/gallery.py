"""Every notebook's figures by name, for redrawing them from results, which do not store how they were drawn.

A notebook's `run.figure(name, draw)` needs the same pair here; a test compares the two.
"""

from functools import partial

import pandas as pd

from kernelproof.lab.claims import scorecard
from kernelproof.lab.export.digests import without_empty_columns
from kernelproof.lab.export.exhibits import Exhibits
from kernelproof.studies import hardware, pipeline_figures
from kernelproof.studies.fbtriton import backward, forward, overheads, steps, training
from kernelproof.studies.flash_kmeans import (
    assignment,
    end_to_end,
    exactness,
    first_result,
    out_of_core,
    picture,
    scatter,
)
from kernelproof.studies.gputok import (
    breakdown,
    by_vocabulary,
    first_input,
    generation,
    latency,
    parity,
    streaming,
    throughput,
)
from kernelproof.studies.tlx import ladder_figures, roles, roles_timeline, service, sweeps


def _verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """What fits across a page. The report has the departures and the sources."""
    return without_empty_columns(table.drop(columns=["id", "departures", "notebook", "hardware", "date"]))


GALLERY = {
    "00_scorecard": Exhibits(
        {"overview": scorecard.draw_overview, "scorecard": scorecard.draw},
        tables={"claims": _verdicts, "targets": _verdicts},
    ),
    "01_hardware_limits": Exhibits({"limits": hardware.draw_limits}, tables={"samples": hardware.limits}),
    "10_bpe_parity": Exhibits({"parity": parity.draw}),
    "11_bpe_latency": Exhibits(
        {"latency": latency.draw_sweep, "one_length": latency.draw_one_length},
        claims={"gputok.speedup_hf": "one_length"},
    ),
    "12_bpe_time_breakdown": Exhibits(
        {"paper": breakdown.draw_paper, "work": breakdown.draw_work, "ours": breakdown.draw_ours}
    ),
    "13_bpe_generation": Exhibits({"generation": generation.draw}, tables={"scores": generation.differences}),
    "14_bpe_throughput": Exhibits({"throughput": throughput.draw_rates, "long_pieces": throughput.draw_long_pieces}),
    "15_bpe_vocabularies": Exhibits({"latency": by_vocabulary.draw_latency, "resident": by_vocabulary.draw_resident}),
    "16_bpe_first_input": Exhibits({"prompts": first_input.draw_prompts, "batch": first_input.draw_batch}),
    "17_bpe_corpus": Exhibits({"streaming": streaming.draw}),
    "20_kmeans_exactness": Exhibits(
        {"wrong_labels": exactness.draw_labels, "trajectories": exactness.draw_trajectories, "picture": picture.draw},
        tables=dict.fromkeys(["photo", "palette", "digits"]),
    ),
    "21_kmeans_assign": Exhibits(
        {"assign": assignment.draw_main, "between": assignment.draw_between, "memory": assignment.draw_memory},
        claims={"flash_kmeans.no_matrix": "memory"},
    ),
    "22_kmeans_update": Exhibits({"update": scatter.draw}),
    "23_kmeans_end_to_end": Exhibits(
        {"iteration": end_to_end.draw_times, "map": end_to_end.draw_map, "faiss": end_to_end.draw_faiss}
    ),
    "24_kmeans_first_result": Exhibits({"first_result": first_result.draw}),
    "25_kmeans_out_of_core": Exhibits({name: partial(out_of_core.draw, name) for name in ("race", "overlap")}),
    "30_tbe_forward": Exhibits({"family": forward.draw_family, "forward": forward.draw_baselines}),
    "31_tbe_backward": Exhibits({"backward": backward.draw}),
    "32_tbe_overheads": Exhibits({"overheads": overheads.draw}),
    "33_tbe_training": Exhibits({"training": training.draw}, tables={"losses": None}),
    "34_tbe_step": Exhibits({"family": steps.draw_family, "steps": steps.draw_baselines}),
    "40_lce_ladder": Exhibits(
        {"ladder": ladder_figures.draw_times, "roofline": ladder_figures.draw_roofline, "sweeps": sweeps.draw}
    ),
    "41_lce_warp_specialization": Exhibits(
        {"depth": roles.draw, "timeline": roles_timeline.draw}, tables={"timeline": None}
    ),
    "42_lce_service": Exhibits({"amdahl": service.draw}),
    "50_pipeline": Exhibits({"clusters": pipeline_figures.draw_clusters}),
}
