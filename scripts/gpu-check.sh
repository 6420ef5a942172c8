#!/bin/bash
# Checks pgcomm on a machine with a GPU. That machine needs CuPy and NCCL, but no network, and nothing is
# installed into its Python. The core is compiled there. If it has no C compiler or lacks Python's headers, also
# bring pgcomm's own wheel, from `make wheel DIST=wheels`.
#
#   scripts/gpu-check.sh fetch [3.12]          with a network: download wheels for that Python on x86-64
#   scripts/gpu-check.sh [STAGE...]            on the GPU machine (default: all stages)
#   scripts/gpu-check.sh rehearse [STAGE...]   the same on one stand-in GPU, with the Python that runs the tests
#
# The stages, the most telling first. Each ends within 8 minutes, set-up included, even if something hangs.
#
#   digits        the doctor, and two ranks that train the digits example
#   conformance   every operation against NumPy, streams, and the order of launches
#   torch         DDP, FSDP2 and the rest of the torch back end, on CUDA tensors
#   failures      kills, aborts and CUDA graphs
#   benchmark     beside raw NCCL and torch's NCCL back end
#
# Each stage leaves STAGE.log in the folder LOGS (default: a temporary one), and its failure does not stop the next.
# PYTHON and WHEELS (default: wheels) say where things are. STAGE_SECONDS (default: 340) is the time for a stage
# without the set-up, and PYTEST_ADDOPTS narrows the tests.
set -uo pipefail
logs=$(realpath -m "${LOGS:-$(mktemp -u)}")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
wheels=${WHEELS:-wheels}
listed() { grep "^$1 = " pyproject.toml | grep -o '"[^"]*"' | tr -d '"'; }
mapfile -t for_building < <(listed requires)
mapfile -t needed < <(listed dependencies)
needed+=(hypothesis ml_dtypes psutil pytest pytest-asyncio pytest-timeout)

if [ "${1:-}" = fetch ]; then
    platforms=(--platform manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64 --platform manylinux2014_x86_64)
    exec "$python" -m pip download --quiet --dest "$wheels" --only-binary :all: --python-version "${2:-3.12}" \
        "${platforms[@]}" "${needed[@]}" "${for_building[@]}"
fi

rehearsal=false
[ "${1:-}" != rehearse ] || { rehearsal=true && shift; }
all=(digits conformance torch failures benchmark)
[ $# -gt 0 ] || set -- "${all[@]}"
for stage; do
    if ! printf '%s\n' "${all[@]}" | grep -qxF -e "$stage"; then
        echo "there is no stage '$stage': the stages are ${all[*]}" >&2
        exit 2
    fi
done
mkdir -p "$logs" || exit

extra=$(mktemp -d)
running=
trap '[ -z "$running" ] || kill -KILL -- "-$running"; rm -rf "$extra"' EXIT
pip_install() { timeout -s KILL "$1" "$python" -m pip install --quiet --no-index --find-links "$wheels" "${@:2}"; }

# Only what this Python lacks is taken from the wheels, so that its CuPy and torch keep their NumPy.
if ! report=$(pip_install 25 --dry-run --report - "${needed[@]}"); then
    echo "packages are missing: run 'scripts/gpu-check.sh fetch' where there is a network, and bring $wheels/" >&2
    exit 1
fi
mapfile -t lacking < <(grep -o 'file://[^"]*\.whl' <<<"$report")
pgcomm=$(compgen -G "$wheels/pgcomm-*.whl" || echo .)
echo "== installing pgcomm from $(realpath "$pgcomm")"
if ! pip_install 80 --no-deps --no-warn-conflicts --target "$extra" "$pgcomm" "${lacking[@]}"; then
    echo "pgcomm could not be installed in 80 s: bring its wheel, from 'make wheel DIST=$wheels'" >&2
    exit 1
fi
export PYTHONPATH="$extra:$PWD${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
if $rehearsal; then
    export STANDIN_DIR=$extra STANDIN_DEVICES=1
    "$python" -c 'import pathlib, sys, tests.gpu.standin as s; s.build(pathlib.Path(sys.argv[1]))' "$extra" || exit
    PYTHONPATH+=:$PWD/tests/gpu/standin/startup
fi

count='from pgcomm._backends.gpu import driver; print(driver.device_count())'
timeout -s KILL 20 "$python" -c "$count" >"$extra/gpus" 2>&1
gpus=$(tail -n 1 "$extra/gpus")
if ! [[ $gpus =~ ^[1-9][0-9]*$ ]]; then
    echo "this machine has no usable GPU (${gpus:-its driver does not answer})" >&2
    exit 1
fi

run_stage() {
    local of_failures=(tests/gpu/test_{failures,host_suites,graphs,hardware}.py)
    local elsewhere=(tests/gpu/test_{commands,torch}.py "${of_failures[@]}")
    local first=(tests/gpu/test_{conformance,streams}.py) rest
    tests() { NCCL_CHECK_POINTERS=1 "$python" -m pytest -m gpu -v --tb=short --durations=5 "$@"; }
    case $1 in
    digits)
        timeout --foreground -k 5 90 "$python" -m pgcomm doctor
        local doctor=$?
        tests -s tests/gpu/test_commands.py && return $doctor
        ;;
    conformance)
        mapfile -t rest < <(printf '%s\n' tests/gpu/test_*.py "${first[@]}" "${elsewhere[@]}" | sort | uniq -u)
        tests "${first[@]}" "${rest[@]}"
        ;;
    torch) tests tests/gpu/test_torch.py ;;
    failures) tests "${of_failures[@]}" ;;
    benchmark) "$python" benchmarks/gpu.py ;;
    esac
}
export python
export -f run_stage

summary=()
status=0
for stage; do
    echo "== $stage"
    log=$logs/$stage.log
    : >"$log"
    # To a file, since a process that cannot be killed would hold a pipe open. SIGINT has pytest say what has failed.
    timeout -s INT -k 10 "${STAGE_SECONDS:-340}" bash -c 'run_stage "$0"' "$stage" >>"$log" 2>&1 </dev/null &
    running=$!
    tail -n +1 -s 0.2 -f --pid "$running" "$log" &
    wait "$running"
    case $? in
    0) verdict=passed ;;
    124 | 137) verdict="RAN OUT OF TIME" status=1 ;;
    *) verdict=FAILED status=1 ;;
    esac
    kill -KILL -- "-$running" 2>/dev/null # what is left of its process group
    running=
    wait
    summary+=("$stage: $verdict $(tail -n 1 "$log" | sed -n 's/^=* \(.* in .*\) =*$/(\1)/p')")
done
echo "== GPUs: $gpus, logs in $logs"
printf '%s\n' "${summary[@]}"
if $rehearsal; then
    echo "That was a rehearsal: nothing ran on a GPU."
elif [ "$gpus" = 1 ]; then
    echo "Not checked with one GPU: traffic between GPUs, stray contexts, and bus bandwidth."
fi
exit $status
