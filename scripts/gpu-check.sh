#!/bin/bash
# Checks pgcomm on a machine with a GPU. That machine needs CuPy and NCCL, but no network, and nothing is
# installed into its Python. The core is compiled there. If it has no C compiler or lacks Python's headers, also
# bring pgcomm's own wheel, from `make wheel DIST=wheels`.
#
#   scripts/gpu-check.sh fetch [3.12]   with a network: download wheels for that Python on x86-64 into wheels/
#   scripts/gpu-check.sh [STEP...]      on the GPU machine: doctor, benchmark, tests (default: all)
#
# PYTHON, WHEELS (default: wheels) and LOGS (default: a temporary folder) override where things are. One step's
# failure does not stop the others. PYTEST_ADDOPTS narrows the tests.
set -uo pipefail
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

steps=("$@")
[ $# -gt 0 ] || steps=(doctor benchmark tests)
for step in "${steps[@]}"; do
    if ! [[ $step =~ ^(doctor|benchmark|tests)$ ]]; then
        echo "there is no step '$step': use fetch, doctor, benchmark or tests" >&2
        exit 2
    fi
done

extra=$(mktemp -d)
trap 'rm -rf "$extra"' EXIT
pip_install() { "$python" -m pip install --quiet --no-index --find-links "$wheels" "$@"; }

# Only what this Python lacks is taken from the wheels, so that its CuPy and torch keep their NumPy.
if ! report=$(pip_install --dry-run --report - "${needed[@]}"); then
    echo "packages are missing: run 'scripts/gpu-check.sh fetch' where there is a network, and bring $wheels/" >&2
    exit 1
fi
mapfile -t lacking < <(grep -o 'file://[^"]*\.whl' <<<"$report")
pgcomm=$(compgen -G "$wheels/pgcomm-*.whl" || echo .)
echo "== installing pgcomm from $(realpath "$pgcomm")"
pip_install --no-deps --no-warn-conflicts --target "$extra" "$pgcomm" "${lacking[@]}" || exit
export PYTHONPATH="$extra:$PWD${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}

gpus=$("$python" -c 'from pgcomm._backends.gpu import driver; print(driver.device_count())' 2>&1 | tail -n 1)
if ! [[ $gpus =~ ^[1-9][0-9]*$ ]]; then
    echo "this machine has no usable GPU ($gpus)" >&2
    exit 1
fi

doctor() { timeout 120 "$python" -m pgcomm doctor; }
benchmark() { timeout 300 "$python" benchmarks/gpu.py; }
tests() { NCCL_CHECK_POINTERS=1 timeout 1800 "$python" -m pytest tests/gpu -m gpu -v --tb=short --durations=5; }

logs=${LOGS:-$(mktemp -d)}
mkdir -p "$logs"
summary=()
status=0
for step in "${steps[@]}"; do
    echo "== $step"
    if "$step" 2>&1 | tee "$logs/$step.log"; then
        summary+=("$step: passed")
    else
        summary+=("$step: FAILED")
        status=1
    fi
done
echo "== GPUs: $gpus, logs in $logs"
printf '%s\n' "${summary[@]}"
[ "$gpus" -gt 1 ] || echo "Not checked with one GPU: traffic between GPUs, stray contexts, and bus bandwidth."
exit $status
