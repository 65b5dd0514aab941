#!/usr/bin/env bash
# Finds or makes an environment, then runs a kernelproof command or the tests in it.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=$root/.venv
stamp=$venv/kernelproof-stamp # empty while an install is under way
export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}

usage() {
    cat <<'END'
./run_all.sh [--profile quick|lean|full] [--only PATTERN] [--label LABEL] [-p NAME VALUE] [--resume]
                           run the notebooks and print the verdicts
./run_all.sh lab [ARGS]    open working copies of the notebooks; ARGS go to JupyterLab
./run_all.sh sweep ...     run one notebook over a grid of parameters
./run_all.sh figures ...   redraw the figures and tables from stored results
./run_all.sh report ...    write the results as one HTML page
./run_all.sh doctor        say what the environment has, and whether the GPU can be used
./run_all.sh test [ARGS]   run the tests; ARGS go to pytest
./run_all.sh docs          rewrite the generated parts of the README and docs/ from the recorded run
./run_all.sh setup         make .venv, even if the active environment would do

docs/running.md explains the options, as does --help after run, sweep, figures or report.
END
}

say() { echo "run_all.sh: $*" >&2; }
die() { say "$@" && exit 2; }

find_python() {
    local name names=(python3 python python3.13 python3.12 python3.11)
    [[ -n ${PYTHON-} ]] && names=("$PYTHON")
    for name in "${names[@]}"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            command -v "$name"
            return
        fi
    done
    die "needs Python 3.11 or later. Put one on PATH, or name it in PYTHON."
}

# Names the cards on standard input, and fails unless each is known to be older than sm_75.
all_too_old() {
    local name capability names=
    while IFS=, read -r _ _ name capability; do
        [[ $capability =~ ([0-9]+)\.([0-9]) && ${BASH_REMATCH[1]}${BASH_REMATCH[2]} -lt 75 ]] || return
        names+="${names:+ and }${name# } (compute capability${capability})"
    done
    echo "$names"
}

# The cards that CUDA_VISIBLE_DEVICES may mean. CUDA numbers them as nvidia-smi does only under PCI_BUS_ID.
visible_cards() {
    local wanted=${CUDA_VISIBLE_DEVICES-} entry index uuid rest
    [[ $wanted == GPU-* || ($wanted && ${CUDA_DEVICE_ORDER-} == PCI_BUS_ID) ]] || { echo "$cards" && return; }
    while IFS=', ' read -r index uuid rest; do
        for entry in ${wanted//,/ }; do
            [[ $entry != "$index" && $uuid != "$entry"* ]] || echo "$index, $uuid, $rest"
        done
    done <<<"$cards"
}

asks_for_cpu() {
    [[ ${CUDA_VISIBLE_DEVICES-0} =~ ^\ *(-1)?\ *$ || " $* " == *" -p device cpu "* || " $* " == *"device=cpu "* ]]
}

refuse_old_cards() {
    local names problem advice=
    if [[ $cuda_major && $cuda_major -lt 12 ]]; then # such a driver may not know compute_cap
        problem="the NVIDIA driver supports only CUDA $cuda_major. The kernels need driver 525 or later, and"
    elif names=$(all_too_old <<<"$(visible_cards)"); then
        problem="cannot use $names. The kernels need"
        [[ -z ${KAGGLE_KERNEL_RUN_TYPE-} ]] || advice=" On Kaggle, choose the T4 accelerator."
    else
        return 0
    fi
    die "$problem compute capability 7.5 or later: a T4, an RTX 20 or anything newer.$advice" \
        "To use the CPU instead, run: CUDA_VISIBLE_DEVICES= $invocation"
}

# Prints cpu, cuda12 or cuda13. Hiding the GPU does not change the answer, so it never forces a reinstall.
# Both CUDA sets support sm_75 to sm_120.
flavour() {
    if [[ -z $cuda_major || $cuda_major -lt 12 ]] || all_too_old <<<"$cards" >/dev/null; then
        echo cpu # if a GPU is there but nvidia-smi fails, kernelproof says what is wrong with its driver
    elif [[ $cuda_major -eq 12 ]]; then
        echo cuda12
    else
        echo cuda13
    fi
}

# Prints what the active environment lacks for this mode, or nothing if it will do.
shortfall() {
    "$python" - "$mode" "$flavour" "$device" <<'END'
import sys
from importlib import metadata, util

mode, flavour, device = sys.argv[1:]
needed = "torch numpy tiktoken huggingface_hub transformers pandas pyarrow seaborn papermill ipykernel rich".split()
needed += ["sklearn", "psutil", "jinja2", "yaml", "pydantic"]
needed += {"test": ["pytest", "hypothesis", "cloudpickle", "setuptools"], "lab": ["jupyterlab"]}.get(mode, [])
if missing := [name for name in needed if not util.find_spec(name)]:
    print("It lacks", ", ".join(missing) + ".")
    sys.exit()
for name, oldest in ("torch", (2, 10)), ("transformers", (5, 0)):
    if tuple(map(int, metadata.version(name).split(".")[:2])) < oldest:
        print(f"Its {name} is too old.")
        sys.exit()
if flavour != "cpu" and device == "gpu" and mode != "doctor":
    from kernelproof.gpu.device import GpuUnusableError, resolve_device

    try:
        resolve_device()
    except GpuUnusableError as error:
        print(error)
END
}

make_venv() {
    local wanted extras=dev,$flavour base
    wanted="$flavour $(cat "$root/pyproject.toml" "$root"/constraints/*.txt | cksum) $root"
    [[ -x $venv/bin/python && $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
    [[ $device == cpu ]] || refuse_old_cards
    [[ $flavour == cpu ]] && extras=dev,nvrtc,fbgemm-cpu
    if [[ -e $venv && ! -e $stamp ]]; then
        die ".venv was not made by this script. Move it away, or activate it and run: pip install -e '.[$extras]'"
    fi

    say "installing the pinned $flavour set into .venv; this takes a few minutes, once."
    base=$("$python" -c 'import sys; print(sys._base_executable)')
    # Start afresh after an interrupted install, or when torch and CuPy must change their CUDA.
    [[ -x $venv/bin/python && $(cat "$stamp" 2>/dev/null) == "$flavour "*" $root" ]] || rm -rf "$venv"
    mkdir -p "$venv" && : >"$stamp"
    "$base" -m venv "$venv" || die "could not make .venv. On Debian and Ubuntu, install python3-venv."
    install "$extras" || die "the install failed; pip's message is above. Run this again to retry."
    install peers || say "the optional peers did not install; the notebooks will leave them out."
    [[ $flavour == cpu ]] || install fbgemm || say "FBGEMM did not install; the claims about it will not be tested."
    echo "$wanted" >"$stamp"
}

install() (
    cd "$root"
    export PYTHONPATH='' # or the installer would take what it finds there as already installed
    local wanted=(--quiet --constraint "constraints/$flavour.txt" --editable ".[$1]")
    if command -v uv >/dev/null; then
        export UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE-1} # as pip does, or a timed first import would pay for it
        uv pip install --python "$venv/bin/python" "${wanted[@]}" >&2 && return
        say "uv did not succeed; trying pip."
    fi
    "$venv/bin/python" -m pip install --disable-pip-version-check "${wanted[@]}" >&2
)

mode=run
printf -v invocation '%q ' "$0" "$@"
invocation=${invocation% }
case ${1-} in
-h | --help) usage && exit ;;
run | lab | sweep | figures | report | doctor | test | docs | setup) mode=$1 && shift ;;
-* | '') ;;
*) usage >&2 && die "unknown command: $1" ;;
esac

cuda_major=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1) || true
cards=$(nvidia-smi --query-gpu=index,uuid,name,compute_cap --format=csv,noheader 2>/dev/null) || cards=
device=gpu
if [[ $mode =~ figures|report|docs || " $* " =~ \ (-h|--help)\  ]] || asks_for_cpu "$@"; then
    device=cpu
elif [[ $mode != doctor ]]; then # which has more to say, unless it must be installed first
    refuse_old_cards
fi

python=$(find_python)
flavour=$(flavour)
if [[ $mode == setup || (-e $stamp && $(dirname "$python") -ef $venv/bin) ]]; then
    lacking=stamp # an activated .venv is judged by its stamp, since it may be half installed
else
    lacking=$(shortfall) || lacking="It could not be inspected."
    [[ -z $lacking || -s $stamp ]] || say "the active environment will not do. $lacking"
fi
if [[ -n $lacking ]]; then
    make_venv
    python=$venv/bin/python
fi

case $mode in
setup) ;;
test) cd "$root" && exec "$python" -m pytest "$@" ;;
docs) exec "$python" "$root/tools/update_docs.py" "$@" ;;
*) KERNELPROOF_ROOT=${KERNELPROOF_ROOT:-$root} exec "$python" -m kernelproof "$mode" "$@" ;;
esac
