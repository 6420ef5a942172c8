"""Every kernel against NumPy and ml_dtypes, and bit for bit against itself on other instructions."""

import contextlib
import shutil
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pgcomm._backends.host.schedule import THEIRS_FIRST, Kind, Number, Span, Step, contribute, fold
from pgcomm._native import core
from tests.native.compiling import FLAGS, NATIVE, run_compiler
from tests.native.rig import Rig

KERNELS = core.KERNELS.split()
NUMBERS = [name.rstrip("_") for name in core.NUMBERS.split()]
DTYPES = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in NUMBERS}
HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32", "float64", "longdouble"]
COMPLEX = ["complex64", "complex128", "clongdouble"]
# Complex numbers are added as pairs of real ones, and the sum of bools is refused.
FOLDS = [
    (name, kernel)
    for name in NUMBERS
    for kernel in ("sum", "prod", "min", "max", "mean")
    if (kernel == "prod" if name in COMPLEX else name in FLOATS or kernel != "mean")
    and (name, kernel) != ("bool", "sum")
]
# Around the widths of vectors and of unrolled loops.
LENGTHS = [*range(10), 15, 16, 17, 31, 33, 63, 65, 127, 129, 257]
GUARD = 0xA5


class Here:
    """Runs a kernel as a collective would: a fold has one operand come over a link."""

    def __init__(self, rig, portable):
        self.rig, self.portable, self.calls = rig, portable, 0

    def compute(self, kernel, name, first, second, dtype):
        self.calls += 1
        number, count = Number(name, DTYPES[name].itemsize), len(first)
        ours, out = Span(1, count, number), Span(2, count, number)
        size, offset = count * dtype.itemsize, 1 + self.calls % 16
        block = np.full(offset + size + 64, GUARD, np.uint8)
        result = block[offset:][:size]
        if kernel in ("divide", "widen", "narrow"):
            step = Step(Kind.APPLY, ours, out, second or 0, kernel)
        else:
            swapped = self.calls % 2
            step = fold(1, ours, out, kernel, THEIRS_FIRST * swapped)
            first, theirs = (second, first) if swapped else (first, second)
        source = np.concatenate([np.zeros(self.calls % 7, np.uint8), first.view(np.uint8)])[self.calls % 7 :]
        if len(source) == size and self.calls % 3 == 0:
            result[:] = source
            source = result
        core.choose_kernels(self.portable)
        try:
            strands = [[contribute(0, ours)]] if step.kind is Kind.FOLD else []
            self.rig[1].collective(strands, theirs.view(np.uint8) if strands else None)
            self.rig.run(until=self.rig[0].collective([[step]], source, result))
        finally:
            core.choose_kernels(False)
        assert (block[:offset] == GUARD).all() and (block[offset + size :] == GUARD).all()
        return result.copy().view(dtype)


class Emulated:
    def __init__(self, process):
        self.process = process

    def compute(self, kernel, name, first, second, dtype):
        size = len(first) * dtype.itemsize
        request = struct.pack("=4Q", KERNELS.index(kernel), NUMBERS.index(name), first.nbytes, size)
        second = np.float64(second) if kernel == "divide" else first if second is None else second
        self.process.stdin.write(request + first.tobytes() + second.tobytes())
        self.process.stdin.flush()
        return np.frombuffer(self.process.stdout.read(size), dtype)


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        return None
    folder = tmp_path_factory.mktemp("kernels")
    sources = [Path(__file__).with_name("compute.c"), NATIVE / "src/arithmetic.c"]
    run_compiler(
        ["aarch64-linux-gnu-gcc", "-O3", "-static", *FLAGS, f"-I{NATIVE}/src", *sources, "-lm"], folder
    )
    return folder / "a.out"


@pytest.fixture
def check(name, arm_program):
    """Holds one call against `expected` on each processor: this one, the plainest of its kind, and Arm."""
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        rig = stack.enter_context(Rig(2)).connect()
        processors = [Here(rig, portable=False), Here(rig, portable=True)]
        if arm_program and "longdouble" not in name:  # which is another format there
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processors.append(
                Emulated(stack.enter_context(subprocess.Popen(["qemu-aarch64", arm_program], **pipes)))
            )

        def check(kernel, first, second, expected):
            for part in (slice(None), *(slice(length, 2 * length) for length in LENGTHS)):
                operands = first[part], second[part] if isinstance(second, np.ndarray) else second
                results = [each.compute(kernel, name, *operands, expected.dtype) for each in processors]
                assert_same_numbers(results[0], expected[part], signed_zeros=kernel not in ("min", "max"))
                for other in results[1:]:
                    if kernel in ("widen", "narrow"):  # a fold between the two makes all NaNs one
                        assert_same_numbers(other, results[0], signed_zeros=True)
                    else:
                        np.testing.assert_array_equal(bits_of(other), bits_of(results[0]))

        yield check


def reals_of(values):
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values


def bits_of(values):
    """Without the padding of x86's long double."""
    values = reals_of(values)
    padded = values.dtype == np.longdouble and np.finfo(np.longdouble).nmant == 63
    return values.view(np.uint8).reshape(-1, values.itemsize)[:, : 10 if padded else None]


def assert_same_numbers(found, expected, signed_zeros):
    """Any NaN will do for a NaN. NumPy's least or greatest of two zeros depends on the processor."""
    found, expected = reals_of(found), reals_of(expected)
    same = (bits_of(found) == bits_of(expected)).all(axis=1) | ((found != found) & (expected != expected))
    wrong = np.flatnonzero(~(same if signed_zeros else same | (found == expected)))[:5]
    assert not len(wrong), f"at {wrong}: {found[wrong]} and not {expected[wrong]}"


def edges_of(name):
    dtype = DTYPES[name]
    if name == "bool":
        return np.array([False, True])
    if name in COMPLEX:
        parts = edges_of(FLOATS[2 + COMPLEX.index(name)])[::2]
        return np.stack(np.meshgrid(parts, np.roll(parts, 1)), axis=-1).ravel().view(dtype)
    if name not in FLOATS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, least, least + 1, most // 2, most // 2 + 1, most - 1, most], dtype)
    limits = ml_dtypes.finfo(dtype) if name == "bfloat16" else np.finfo(dtype)
    tiny, normal = limits.smallest_subnormal, limits.smallest_normal
    sizes = np.array([0, tiny, 3 * tiny, normal - tiny, normal, limits.eps, 1, limits.max, np.inf], dtype)
    sizes = np.append(sizes, np.array([1 + limits.eps, np.nan], dtype))
    return np.concatenate([sizes, -sizes])


def any_values(name, random, count):
    """Any bits, or for a 16-bit float each of its values as often."""
    dtype = DTYPES[name]
    if name == "bool":
        return random.integers(0, 2, count).astype(bool)
    if name in HALVES:
        return random.permutation(count).astype(np.uint16).view(dtype)
    if "longdouble" in name:  # not all bits are a number
        reals = count * dtype.itemsize // DTYPES["longdouble"].itemsize
        fractions = random.standard_normal(reals).astype(np.longdouble) / 3
        return np.ldexp(fractions, random.integers(-16500, 16400, reals, np.int32)).view(dtype)
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype)


def operands_of(name):
    """Each pair of edge values, pairs of any values, and pairs of like size, whose results are rounded."""
    random, edges, count = np.random.default_rng(0), edges_of(name), 2**16 if name in HALVES else 3001
    firsts, seconds = [np.repeat(edges, len(edges))], [np.tile(edges, len(edges))]
    for _ in range(2):
        firsts.append(any_values(name, random, count))
        seconds.append(any_values(name, random, count))
    if name in FLOATS:
        seconds[-1] = firsts[-1] * random.uniform(-4, 4, count).astype(DTYPES[name])
    elif name in COMPLEX:
        for side in (firsts, seconds):
            side[-1] = random.standard_normal(2 * count).astype(edges.real.dtype).view(edges.dtype) / 3
    order = random.permutation(sum(map(len, firsts)))
    return np.concatenate(firsts)[order], np.concatenate(seconds)[order]


def folded(name, kernel, a, b):
    if name in COMPLEX:  # NumPy's own product is fused on some processors
        parts = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
        return np.stack(parts, axis=-1).ravel().view(a.dtype)
    if kernel == "mean":
        wide = np.float32 if name in HALVES else a.dtype
        return ((a.astype(wide) + b.astype(wide)) / 2).astype(a.dtype)
    return {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}[kernel](a, b)


@pytest.mark.parametrize(("name", "kernel"), FOLDS)
def test_fold(check, name, kernel):
    first, second = operands_of(name)
    check(kernel, first, second, folded(name, kernel, first, second))


@pytest.mark.parametrize("name", ["float32", "float64", "longdouble"])
def test_divide(check, name):
    values, _ = operands_of(name)
    for divisor in (3, 4096):
        check("divide", values, divisor, values / values.dtype.type(divisor))


@pytest.mark.parametrize("name", HALVES)
def test_widen(check, name):
    values = any_values(name, np.random.default_rng(0), 2**16)
    check("widen", values, None, values.astype(np.float32))


@pytest.mark.parametrize("name", HALVES)
def test_narrow(check, name):
    """Each value, the point half way to the next, the floats on either side of both, and any others."""
    exact = np.arange(2**16, dtype=np.uint16).view(DTYPES[name]).astype(np.float32)
    gaps = np.diff(exact, append=exact[-1:])
    gaps = np.where(np.isinf(gaps), np.roll(gaps, 1), gaps)  # after the largest, it overflows at half a gap
    points = np.concatenate([exact, exact + gaps / 2])
    beside = [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([operands_of("float32")[0], points, *beside])
    check("narrow", values, None, values.astype(DTYPES[name]))


def test_no_kernel_is_left_out():
    def exists(name, kernel):
        kind = Kind.APPLY if KERNELS.index(kernel) >= KERNELS.index("divide") else Kind.FOLD
        step = struct.pack("=12q", kind, 0, 0, KERNELS.index(kernel), NUMBERS.index(name), *[0] * 7)
        with contextlib.suppress(ValueError):
            return core.Schedule(step, struct.pack("=q", 1), struct.pack("=3q", 1, 0, 1), 1)

    others = [(name, "divide") for name in FLOATS[2:]] + [(n, k) for n in HALVES for k in ("widen", "narrow")]
    assert {(name, kernel) for name in NUMBERS for kernel in KERNELS if exists(name, kernel)} == {
        *FOLDS,
        *others,
    }
