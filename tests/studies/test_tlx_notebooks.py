"""The linear compression notebooks' own cells at small sizes: as a CPU runs them, and with a made-up GPU."""

import math
import sys
from collections import defaultdict
from dataclasses import astuple, replace
from pathlib import Path

import ikbo_stand_in
import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from counted_memory import CountedMemory
from lce_cells import YOURS, with_yours
from marks import thorough

from kernelproof import linear_compress
from kernelproof.lab import Run, Suite, style
from kernelproof.lab.bench import benchmark
from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.lab.plotting import canvas
from kernelproof.lab.results import load_results
from kernelproof.lab.style import BASELINE, OURS, TORCH_COMPILE
from kernelproof.studies import hardware
from kernelproof.studies.tlx import design, plots, release, workloads
from kernelproof.studies.tlx import providers as p
from kernelproof.studies.tlx.experiments import compress, ladder, other_work, service, sweeps
from kernelproof.studies.tlx.experiments.steps import Steps
from kernelproof.studies.tlx.providers import (
    AUTOTUNED,
    BASELINE_COPYING,
    BASELINE_PADDED,
    DECOMPOSED,
    FUSED,
    IN_PLACE,
    OURS_UNPADDED,
    PADDED,
    PERSISTENT,
)
from kernelproof.studies.tlx.tuning import Tuning
from kernelproof.studies.tlx.workloads import SMALL, Case, Inputs

LADDER, SERVICE = "40_lce_ladder", "42_lce_service"
MILLISECONDS = {
    **{BASELINE: 2.0, DECOMPOSED: 1.6, PADDED: 0.8, FUSED: 0.64, PERSISTENT: 0.5, OURS: 0.25, OURS_UNPADDED: 0.3},
    **{BASELINE_COPYING: 3.0, BASELINE_PADDED: 0.1, IN_PLACE: 0.6, AUTOTUNED: 0.55},
    **{p.META_BASELINE: 2.1, p.META_DECOMPOSED: 1.4, p.META_PADDED: 0.7, p.META_PERSISTENT: 0.4},
    **{p.META_FUSED: 0.56, p.META_FUSED_FORK: 0.5},
    **{service.EMBEDDINGS: 1.0, service.MLP: 2.0, str(design.PERSISTENT_SETTINGS[1]): 0.1},
}


@pytest.fixture(autouse=True)
def few_points(monkeypatch):
    monkeypatch.setattr(sweeps, "BATCHES", (1, 2, 4))
    monkeypatch.setattr(sweeps, "PER_USERS", (1, 5, 64))
    monkeypatch.setattr(service, "SIZES", service.CPU_SIZES)


@pytest.fixture
def made_up_gpu(monkeypatch):
    """Torch on the CPU computes everything. Clocks read `MILLISECONDS`, but for what a test puts in the result."""
    exceptions = {}

    def start(run, *arguments, real=Run.__init__, **options):
        real(run, *arguments, **options)
        run.on_gpu, run.profile, run.machine["gpu"] = True, "full", {"name": "H100"}

    def clock(contenders, *, device, samples, flush_l2, case, burst=1):
        assert flush_l2
        rows = []
        for name, entry in contenders.items():
            is_request = getattr(entry.call, "func", entry.call).__name__ == "request"
            ms = exceptions.get((case, name, entry.clock), MILLISECONDS.get(name, 9)) + 3 * is_request
            rows.append((case, name, entry.clock, 0, ms / 1e3))
        return pd.DataFrame(rows, columns=["case", "contender", "clock", "sample", "seconds"])

    def kernel(*arguments):
        design._check(*arguments[:5])
        return p.Decomposed().compress(Inputs(*arguments[:5]))()

    for provider in p.Compiled, p.Autotuned, p.OursInTriton:
        monkeypatch.setattr(provider, "compress", p.Decomposed.compress)
    for name, stand_in in {"fused": kernel, "persistent": kernel, "persistent_obstacle": lambda cand: None}.items():
        monkeypatch.setattr(design, name, stand_in)
    monkeypatch.setattr(Run, "__init__", start)
    for module in workloads, ladder:
        monkeypatch.setattr(module, "META", SMALL)
    monkeypatch.setattr(benchmark, "measure", clock)
    monkeypatch.setattr(hardware, "transfer", lambda run: pd.DataFrame())
    monkeypatch.setattr(ladder, "with_peak_memory", lambda call, *_: (out := call(), out.nbytes + 1000))
    for name in "set_device", "empty_cache":
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    return exceptions


@pytest.fixture
def not_hopper(made_up_gpu, monkeypatch):
    monkeypatch.setattr(design, "persistent_obstacle", lambda cand: "needs a GPU of the Hopper generation")


@pytest.fixture
def authors_code(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "authors"
    for name in [name for name in sys.modules if name.partition(".")[0] == "ikbo"]:
        del sys.modules[name]


def measured(results, side):
    return {key: found[side]["value"] for key, found in results.manifest["findings"].items() if found[side]}


def test_on_a_cpu_all_that_is_timed_is_checked_and_nothing_is_judged(execute):
    tables = execute(LADDER).tables
    others, checks = tables["other_work"], tables["checks"].set_index(["case", "contender"])
    backward = others["case"] == other_work.BACKWARD
    assert set(others[backward]["contender"]) == {PADDED, IN_PLACE, OURS}
    timed = pd.concat([tables["samples"], tables["sweeps"], others])
    assert set(zip(timed["case"], timed["contender"], strict=True)) == set(checks.index)
    assert {BASELINE, DECOMPOSED, PADDED, OURS, OURS_UNPADDED} <= set(timed["contender"])
    assert {FUSED, PERSISTENT, TORCH_COMPILE} <= set(tables["left_out"]["left out"])


def test_on_a_cpu_the_service_is_measured_and_the_readers_share_is_worked_out(execute, capsys):
    tables = execute(SERVICE).tables
    assert "4× on 40 of 100 ms leaves 70 ms" in capsys.readouterr().out
    assert set(tables["gains"]["contender"]) == set(tables["scores"]["contender"]) == {IN_PLACE, OURS_UNPADDED}
    assert tables["gains"]["case"].nunique() == len(service.CPU_SIZES)


def test_a_share_in_percent_stops_the_notebook_before_it_measures(run_cells, monkeypatch):
    monkeypatch.delattr(service, "Request")
    with pytest.raises(ValueError, match="share: expected a fraction"):
        run_cells(SERVICE, share=40.0)


def test_claims_are_about_the_design_with_ours_beside_the_total(run_cells, made_up_gpu):
    results = run_cells(LADDER)
    steps = {"tlx.decomposed": 1.25, "tlx.padded": 2, "tlx.fused": 1.25, "tlx.persistent": 1.28}
    assert measured(results, "design") == pytest.approx({"tlx.total": 4, **steps})
    assert measured(results, "ours") == pytest.approx({"tlx.total": 8})
    findings = results.manifest["findings"]
    assert {findings[key]["code"] for key in ladder.CLAIMS} == {"our rebuild"}
    memory = results.tables["memory"]
    assert list(memory["contender"]) == list(results.tables["samples"]["contender"])
    assert set(memory["peak_bytes"]) == {1000}
    assert list(results.tables["published"]["ms"]) == [1.944, 1.389, 0.798, 0.58, 0.482]


def test_without_the_fork_the_release_decides_up_to_step_3(run_cells, made_up_gpu, authors_code):
    results = run_cells(LADDER, authors_code=ikbo_stand_in.write(authors_code, fork=False))
    steps = {"tlx.decomposed": 1.5, "tlx.padded": 2, "tlx.fused": 1.25, "tlx.persistent": 1.28}
    assert measured(results, "design") == pytest.approx({"tlx.total": 4, **steps})
    codes = [results.manifest["findings"][key]["code"] for key in ladder.CLAIMS]
    assert [code.startswith("authors' code (FBGEMM sha256:") for code in codes] == [True, True, True, False, False]
    assert "needs fbtriton" in results.tables["left_out"].set_index("left out").loc[p.META_PERSISTENT, "reason"]
    assert "triton.language.extra.tlx" not in sys.modules


@pytest.mark.thorough
def test_with_the_fork_the_release_decides_all_and_the_gap_is_kept(run_cells, made_up_gpu, authors_code):
    results = run_cells(LADDER, authors_code=ikbo_stand_in.write(authors_code, fork=True))
    steps = {"tlx.decomposed": 1.5, "tlx.padded": 2, "tlx.fused": 1.4, "tlx.persistent": 1.25}
    assert measured(results, "design") == pytest.approx({"tlx.total": 5.25, **steps})
    assert results.manifest["findings"]["tlx.total"]["code"].endswith("with fbtriton 0.7")
    assert {p.META_FUSED_FORK, p.META_PERSISTENT} <= set(results.tables["sweeps"]["contender"])
    gaps = ladder.gap_summary(results.tables["rebuild_gap"], SMALL).set_index("release")["main shape"]
    assert (gaps[p.META_DECOMPOSED], gaps[p.META_PERSISTENT]) == ("+14.3%", "+25.0%")


def test_the_sweep_takes_torchs_best_form_at_each_point_and_shows_every_loss(run_cells, made_up_gpu, shown):
    two, four = (str(replace(SMALL, batch=batch)) for batch in (2, 4))
    made_up_gpu.update({(two, TORCH_COMPILE, "queued"): 0.2, (four, OURS, "wall"): 5})
    best = sweeps.times(run_cells(LADDER).tables["sweeps"], sweeps.BATCH).set_index("candidates")
    assert list(best["that form"]) == [IN_PLACE, TORCH_COMPILE, IN_PLACE]
    assert list(best[sweeps.BEST_TORCH] / best[OURS]) == pytest.approx([2.4, 0.8, 2.4])
    assert any("we lose at" in html and "host included: 4" in html for html in shown)


def test_the_fastest_setting_that_is_right_is_kept(run_cells, made_up_gpu, monkeypatch):
    first, fastest = design.PERSISTENT_SETTINGS[:2]
    used = []

    def wrong_at_first(*arguments, right=design.persistent):
        used.append(arguments[-1])
        return right(*arguments) * (arguments[-1] != first)

    monkeypatch.setattr(design, "persistent", wrong_at_first)
    tables = run_cells(SERVICE).tables
    assert set(used[len(design.PERSISTENT_SETTINGS) :]) == {fastest}
    assert set(tables["settings"]["contender"]) == set(map(str, design.PERSISTENT_SETTINGS[1:]))
    assert str(first) in set(tables["left_out"]["case"])


def test_without_hopper_step_4_is_left_out_with_its_reason(run_cells, not_hopper):
    results = run_cells(LADDER)
    assert set(measured(results, "design")) == {"tlx.decomposed", "tlx.padded", "tlx.fused"}
    for key in "tlx.total", "tlx.persistent":
        assert "Hopper" in results.manifest["findings"][key]["reason"]
    assert set(run_cells(SERVICE).tables["gains"]["contender"]) == {IN_PLACE, FUSED, OURS_UNPADDED}


def test_at_another_shape_claims_say_so(run_cells, made_up_gpu):
    results = run_cells(LADDER, lce_shape=[8, 4, 8, 5, 3, 2], autotune=False)
    assert set(measured(results, "ours")) == {"tlx.total"}
    assert "not Meta's shape" in " ".join(results.manifest["findings"]["tlx.total"]["departures"])
    assert results.tables["published"].empty
    assert AUTOTUNED not in set(results.tables["samples"]["contender"])


@pytest.mark.parametrize("name", [LADDER, SERVICE])
def test_a_card_that_is_too_small_gives_reasons(run_cells, made_up_gpu, monkeypatch, name):
    def no_room(inputs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(compress, "Reference", no_room)
    results = run_cells(name)
    assert "ran out of memory" in set(results.tables["left_out"]["reason"])
    assert all("ran out of memory" in found["reason"] for found in results.manifest["findings"].values())


@pytest.fixture
def with_memory(run_cells, made_up_gpu, monkeypatch):
    """Runs a notebook on a card that holds so many times the candidates' features."""
    monkeypatch.setattr(hardware, "ceilings", lambda run, real=hardware.ceilings: unlimited(real, run))
    memory = CountedMemory()

    def unlimited(action, *arguments):
        limit, memory.limit = memory.limit, math.inf
        found, memory.limit = action(*arguments), limit
        return found

    def run(name, times, **parameters):
        memory.limit = times * 2 * SMALL.batch * SMALL.k_cand * SMALL.n
        with memory:
            return run_cells(name, **parameters)

    return run


@pytest.mark.parametrize(("times", "cut"), [thorough(19, False), (12, True)])
def test_on_a_small_card_the_batch_is_cut_last_and_no_claim_is_lost(with_memory, times, cut):
    results = with_memory(LADDER, times)
    assert set(measured(results, "design")) == set(ladder.CLAIMS)
    assert ladder.APART in departures(results, "tlx.total")
    assert ("not 64, to fit" in departures(results, "tlx.total")) == cut == results.tables["published"].empty
    assert "ran out of memory" not in reasons(results).values()
    assert {p.JOINED, p.OURS_BF16} <= set(results.tables["samples"]["contender"])
    assert any(case.startswith(other_work.BACKWARD) for case in results.tables["other_work"]["case"])


@pytest.mark.thorough
def test_a_readers_shape_is_never_cut(with_memory, shown):
    results = with_memory(LADDER, 12, lce_shape=list(astuple(SMALL)))
    assert not any("to fit" in note for note in results.manifest.get("departures", ()))
    assert any(f"{SMALL} does not fit" in html for html in shown)


def test_the_tutorials_batch_is_cut_only_once_its_steps_need_it(project, shown, made_up_gpu, monkeypatch):
    monkeypatch.setattr(hardware, "ceilings", lambda run: defaultdict(lambda: 1.0))
    run, notes = Run("05_build_lce", device="cpu"), []
    steps = Steps(run, Case(SMALL, torch.float16))
    with CountedMemory(limit=19 * 2 * SMALL.batch * SMALL.k_cand * SMALL.n):
        for step in range(12):
            steps.time(str(step), lambda *inputs: p.Decomposed().compress(Inputs(*inputs))())
            notes.append(list(run.departures))
    assert notes[0] == [] and len(notes[-1]) == 1 and "not 64, to fit" in notes[-1][0]
    assert run.results().tables["samples"]["contender"].nunique() == 13


@pytest.mark.thorough
def test_on_a_small_card_every_model_is_served(with_memory):
    results = with_memory(SERVICE, 15, profile="full")
    assert results.tables["gains"]["case"].nunique() == len(service.SIZES)
    assert "not 64, to fit" in results.manifest["departures"][0]


def test_without_tensor_cores_in_triton_step_3_is_measured_and_not_judged(run_cells, not_hopper, monkeypatch):
    monkeypatch.setattr(Run, "on_turing", True)
    results = run_cells(LADDER, dtype="bf16")
    assert set(measured(results, "design")) == {"tlx.decomposed", "tlx.padded"}
    assert "no tensor cores on sm_75" in (reason := results.manifest["findings"]["tlx.fused"]["reason"])
    assert "1.2× here" in reason and "no bf16 instructions" in departures(results, "tlx.padded")


def test_on_an_emulated_architecture_step_3_is_measured_and_not_judged(run_cells, not_hopper, monkeypatch):
    monkeypatch.setattr(Run, "emulates_architecture", True)
    results = run_cells(LADDER)
    assert set(measured(results, "design")) == {"tlx.decomposed", "tlx.padded"}
    assert "step 2's cuBLAS keeps the real card's" in results.manifest["findings"]["tlx.fused"]["reason"]


def test_where_a_request_is_the_sum_of_its_parts_the_prediction_is_exact(run_cells, made_up_gpu):
    gains = run_cells(SERVICE).tables["gains"]
    assert list(gains["predicted"]) == pytest.approx(list(gains["measured"]))
    design_row = gains[gains["contender"] == PERSISTENT].iloc[0]
    assert list(design_row[["share", "speedup", "measured"]]) == pytest.approx([0.5, 6, 6 / 3.5])
    assert list(design_row[["product_share", "product_speedup", "product_predicted"]]) == pytest.approx(
        [1 / 3, 4, 6 / 4.5]
    )


def reasons(results):
    return dict(zip(*(results.tables["left_out"][column] for column in ("left out", "reason")), strict=True))


def departures(results, claim):
    return "; ".join(results.manifest["findings"][claim]["departures"])


def words(draw, results):
    figure = draw(results)
    figure.draw_without_rendering()
    found = [text.get_text() for text in figure.findobj(plt.Text)]
    plt.close(figure)
    return found


def test_amdahls_cell_needs_only_the_parameters_cell(capsys):
    cells = code_cells(Path(__file__).parents[2] / "notebooks" / f"{SERVICE}.ipynb")
    namespace = {}
    exec(cells[0].source.replace("share = 0.4", "share = 0.2"), namespace)
    exec(next(cell.source for cell in cells if "amdahl.describe" in cell.source), namespace)
    assert "4× on 20 of 100 ms leaves 85 ms" in capsys.readouterr().out


@pytest.mark.parametrize("name", [LADDER, "41_lce_warp_specialization", SERVICE])
@pytest.mark.parametrize(
    "wrong",
    [{"dtype": "fp8"}, {"tile": [128, 128]}, {"tile": [128, 100, 64]}, {"warps": 0}, {"stages": 9}],
    ids=str,
)
def test_a_wrong_parameter_is_named_before_anything_is_measured(run_cells, name, wrong):
    def as_far_as_the_set_up(cells):
        return cells[: 1 + next(at for at, cell in enumerate(cells) if "print(run" in cell.source)]

    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}: expected[^\\n]*$"):
        run_cells(name, order=as_far_as_the_set_up, **wrong)


@pytest.mark.parametrize(
    ("tuning", "reason", "step_3_runs"),
    [
        (Tuning(warps=8), "one consumer of 4 warps", True),
        (Tuning(stages=1), "at least 2", True),
        (Tuning([32, 64, 64]), "at least 64 rows", True),
        (Tuning([128, 256, 64]), "do not fit the registers of 4 warps", True),
        (Tuning([256, 256, 64]), "do not fit the registers", False),
        (Tuning([224, 192, 32]), "powers of two", False),
        (Tuning(warps=12), "powers of two", False),
    ],
    ids=str,
)
def test_a_step_that_cannot_take_a_value_says_why(project, made_up_gpu, tuning, reason, step_3_runs):
    suite = Suite(Run(LADDER, device="cpu"), [p.Fused(tuning=tuning), p.Persistent(tuning=tuning)])
    assert list(suite.providers) == [FUSED] * step_3_runs
    assert f"cannot take {tuning}" in suite.reason("", PERSISTENT) and reason in suite.reason("", PERSISTENT)


@pytest.mark.parametrize("name", [LADDER, thorough(SERVICE)])
def test_the_settings_and_the_type_reach_every_launch(run_cells, made_up_gpu, monkeypatch, name):
    launches = set()

    def noted(*arguments, real=design.fused):
        launches.add((arguments[3].dtype, *arguments[5][:4]))
        return real(*arguments)

    for step in "fused", "persistent":
        monkeypatch.setattr(design, step, noted)
    results = run_cells(name, tile=[64, 32, 16], stages=7, dtype="bf16")
    assert launches == {(torch.bfloat16, 64, 32, 16, 7)}
    assert results.manifest["departures"][0] == "bf16, not Meta's fp16"
    if name == LADDER:
        assert "held to tile=64×32×16, stages=7" in departures(results, "tlx.persistent")
        assert results.tables["published"].empty and "a tile of its own" in reasons(results)[p.FUSED_WIDE]
        (caption,) = style.pages(plots.draw_ladder, results, canvas.NOTEBOOK, lambda figure: figure.get_supxlabel())
        assert "Departures: bf16" in caption


def test_metas_tuners_are_held_to_the_settings_and_let_go_again(project, made_up_gpu, authors_code):
    def step_3(tuning):
        provider = release.providers(authors_code, tuning=tuning)[3]
        suite = Suite(Run(LADDER, device="cpu"), [provider])
        return suite.measure(ladder.Ladder, [Case(SMALL, torch.float16)], timed=False).checks["setting"].item()

    ikbo_stand_in.write(authors_code, fork=False)
    assert step_3(Tuning([32, 64, 16], 2)) == "32×64×16, 2 stages, 2 warps, of 1"
    assert step_3(Tuning(stages=5)) == "128×128×64, 5 stages, 4 warps, of 2"
    assert step_3(Tuning()) == "128×128×64, 2 stages, 4 warps, of 2"


@pytest.mark.thorough
def test_the_settings_reach_metas_kernels_in_their_own_processes(run_cells, made_up_gpu, authors_code):
    checks = run_cells(LADDER, authors_code=ikbo_stand_in.write(authors_code, fork=True), stages=6).tables["checks"]
    settings = checks[checks["case"] == str(SMALL)].set_index("contender")["setting"]
    assert set(settings[[p.META_FUSED_FORK, p.META_PERSISTENT]]) == {"128×128×64, 6 stages, 4 warps, of 2"}


@pytest.mark.thorough
def test_a_verdict_says_when_metas_code_could_not_take_the_type(run_cells, made_up_gpu, authors_code):
    folder = ikbo_stand_in.write(authors_code, fork=True)
    results = run_cells(LADDER, authors_code=folder, dtype="bf16")
    codes = {key: found["code"][:7] for key, found in results.manifest["findings"].items()}
    assert (codes["tlx.fused"], codes["tlx.persistent"], codes["tlx.total"]) == ("authors", "our reb", "our reb")
    assert f"{p.META_PERSISTENT} cannot take any dtype but fp16" in departures(results, "tlx.total")

    results = run_cells(LADDER, authors_code=folder, dtype="fp32")
    assert set(measured(results, "design")) == {"tlx.decomposed", "tlx.padded"}
    assert all("dtype=fp32" in reasons(results)[name] for name in (p.META_FUSED, FUSED, PERSISTENT))


def test_the_readers_function_is_in_every_figure_and_in_no_verdict(run_cells, made_up_gpu, monkeypatch):
    monkeypatch.setitem(MILLISECONDS, YOURS, 0.01)
    results = run_cells(LADDER, order=with_yours)
    steps = {"tlx.decomposed": 1.25, "tlx.padded": 2, "tlx.fused": 1.25, "tlx.persistent": 1.28}
    assert measured(results, "design") == pytest.approx({"tlx.total": 4, **steps})
    assert measured(results, "ours") == pytest.approx({"tlx.total": 8})
    assert all(YOURS in set(results.tables[name]["contender"]) for name in ("checks", "sweeps", "other_work"))
    assert YOURS not in set(sweeps.times(results.tables["sweeps"], sweeps.BATCH)["that form"])
    bars = [text for text in words(plots.draw_ladder, results) if text in MILLISECONDS]
    assert list(dict.fromkeys(bars)) == [*p.RUNGS, OURS, YOURS]
    for draw in plots.draw_roofline, plots.draw_sweeps:
        assert any(text.startswith(YOURS) for text in words(draw, results))


def test_the_two_bar_figures_share_out_all_the_recorded_providers():
    results = load_results(Path(__file__).parents[2] / "data/results/reference-h200" / LADDER)
    timed = set(results.tables["samples"]["contender"])
    rungs, others = (timed.intersection(words(draw, results)) for draw in (plots.draw_ladder, plots.draw_others))
    assert rungs - {OURS} == timed - others and len(rungs) == 6
    assert {p.REBUILD_OF[name] for name in rungs - {OURS}} == set(p.RUNGS)


def test_a_function_that_spoils_its_inputs_spoils_only_its_own(project, shown):
    def spoiling(*inputs):
        return sum(tensor.zero_().sum() for tensor in inputs)

    suite = Suite(Run(LADDER, device="cpu"), [p.InPlace()])
    suite.add("first", compress=spoiling)
    suite.add("mine", compress=linear_compress)
    samples, _ = suite.measure(compress.Compress, [Case(SMALL, torch.float32)], samples=1)
    assert list(samples["contender"]) == [IN_PLACE, YOURS] and "it returned [] of float32" in shown[-1]


def test_the_readers_function_serves_requests(run_cells, made_up_gpu):
    results = run_cells(SERVICE, order=with_yours)
    assert YOURS in set(results.tables["gains"]["contender"]) & set(results.tables["scores"]["contender"])
    assert any(text.startswith(YOURS) for text in words(plots.draw_amdahl, results))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here")
@pytest.mark.parametrize(
    ("fork", "theirs"),
    [(False, [p.META_FUSED, PERSISTENT]), thorough(True, [p.META_FUSED, p.META_FUSED_FORK, p.META_PERSISTENT])],
)
def test_in_notebook_05_a_rebuild_runs_only_where_metas_step_does_not(
    run_cells, made_up_gpu, authors_code, fork, theirs
):
    def interpreting(cells):
        cells[1].source = cells[1].source.replace("import_triton(run)", "(t := __import__('triton')), t.language")
        return cells

    folder = ikbo_stand_in.write(authors_code, fork=fork)
    results = run_cells("05_build_lce", order=interpreting, authors_code=folder, lce_shape=[3, 5, 8, 10, 6, 2])
    assert list(results.tables["samples"]["contender"])[4:] == ["yours (3 fused)", *theirs, OURS]
