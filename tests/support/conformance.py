"""Every array operation against NumPy, under seeded random shapes, dtypes and strides.

All ranks draw the same cases, and each works out everybody's input, so each has the oracle's answer.
A back end's test passes a `Library` that puts the arrays where it wants them.
"""

import functools
import math
import random

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMBERS = [np.dtype(code) for code in "?bBhHiIlLefdgFDG"] + [BFLOAT16]
OPAQUE = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype("S3"), np.dtype("M8[s]"), np.dtype("i2,f4")]
ORACLES = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
MOVING = [
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
    "all_gather_v",
    "all_to_all_v",
    "ring",
]


class Library:
    """NumPy arrays, laid out in memory in every way."""

    dtypes = NUMBERS + OPAQUE
    layouts = ("plain", "plain", "transposed", "gaps", "reversed", "swapped", "unaligned")

    def reductions(self, dtype):
        if dtype in OPAQUE:
            return []
        by_kind = {"b": ["min", "max", "prod"], "c": ["sum", "avg", "prod"]}
        return by_kind.get(dtype.kind, [op for op in ORACLES if op != "avg" or dtype.kind not in "iu"])

    def put(self, values, layout):
        """An array of this library with these values."""
        shape, dtype = values.shape, values.dtype
        if layout == "transposed":
            array = np.empty(shape[::-1], dtype).T
        elif layout == "gaps":
            array = np.empty((*shape, 2), dtype)[..., 1]
        elif layout == "reversed" and shape:
            array = np.empty(shape, dtype)[::-1]
        elif layout == "swapped" and dtype.kind in "iufc" and dtype.char not in "gG" and dtype.isbuiltin == 1:
            array = np.empty(shape, dtype.newbyteorder())
        elif layout == "unaligned":
            array = np.ndarray(shape, dtype, bytearray(values.nbytes + 1), offset=1)
        else:
            array = np.empty(shape, dtype)
        array[...] = values
        return array

    def get(self, array):
        assert type(array) is np.ndarray
        return array


def values_for(seed, shape, dtype, op=None):
    """Small whole numbers, so that every order of reduction gives the same exact result."""
    generator = np.random.default_rng(seed)
    if dtype in OPAQUE:
        return (
            generator.integers(1, 100, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)
        )
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < (0.2 if op == "max" else 0.8))
    low, high = (1, 3) if op == "prod" else (0 if dtype.kind == "u" else -9, 10)
    values = np.asarray(generator.integers(low, high, shape, np.int8))
    if dtype.kind == "c" and op != "prod":
        return np.asarray(values + 1j * generator.integers(low, high, shape, np.int8)).astype(dtype)
    return values.astype(dtype)


def reduced(arrays, op):
    dtype = arrays[0].dtype
    total = np.asarray(functools.reduce(ORACLES[op], arrays))
    if op != "avg":
        return total
    if dtype.kind == "c":
        return np.asarray(total.real / len(arrays) + 1j * (total.imag / len(arrays))).astype(dtype)
    return np.asarray(total.astype(np.float32 if dtype.itemsize == 2 else dtype) / len(arrays)).astype(dtype)


class Case:
    def __init__(self, group, library, seed, kinds, largest):
        self.group, self.library, self.seed = group, library, seed
        self.shared = shared = random.Random(seed)
        self.own = random.Random(seed * 1000 + group.rank + 1)
        self.kind = shared.choice(kinds)
        reduces = self.kind in REDUCING
        self.dtype = shared.choice(
            [dtype for dtype in library.dtypes if not reduces or library.reductions(dtype)]
        )
        self.op = shared.choice(library.reductions(self.dtype)) if reduces else None
        self.root = shared.randrange(group.size)
        self.shape = [shared.choice([0, 1, 1, 2, 3, 3, 5, 7]) for _ in range(shared.randrange(4))]
        if self.shape and shared.random() < 0.35:
            count = int(2 ** shared.uniform(10, math.log2(largest))) // self.dtype.itemsize
            self.shape[0] = count // max(1, math.prod(self.shape[1:])) + 1
        self.shape = tuple(self.shape)

    def __repr__(self):
        return f"seed {self.seed}: {self.kind} {self.op} {self.dtype} {self.shape} root {self.root}"

    def inputs(self, shape):
        return [values_for([self.seed, rank], shape, self.dtype, self.op) for rank in range(self.group.size)]

    def put(self, values):
        return self.library.put(values, self.own.choice(self.library.layouts))

    def blank(self, shape):
        return self.put(values_for(7, shape, self.dtype))

    def maybe_blank(self, shape):
        return self.blank(shape) if self.own.random() < 0.5 else None

    def check(self, array, expected):
        actual = self.library.get(array)
        assert actual.shape == expected.shape
        assert actual.dtype.newbyteorder("=") == expected.dtype or actual.dtype == expected.dtype
        if self.dtype in OPAQUE:
            assert actual.tobytes() == expected.tobytes()
        elif self.op == "avg" and getattr(self.library, "rounds_averages", False):
            np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), atol=0.2)
        else:
            assert np.array_equal(actual, expected), (actual, expected)

    async def call(self, method, values, out, expected, **keywords):
        x = self.put(values)
        result = await method(x, out=out, **keywords)
        assert out is None or result is out
        self.check(result, expected)
        self.check(x, values)

    async def all_reduce(self, g):
        inputs = self.inputs(self.shape)
        if self.own.random() < 0.5:
            return await self.call(
                g.all_reduce, inputs[g.rank], self.blank(self.shape), reduced(inputs, self.op), op=self.op
            )
        x = self.put(inputs[g.rank])
        assert await g.all_reduce(x, self.op) is x
        self.check(x, reduced(inputs, self.op))

    async def reduce(self, g):
        inputs = self.inputs(self.shape)
        x = self.put(inputs[g.rank])
        await g.reduce(x, self.root, self.op)
        self.check(x, reduced(inputs, self.op) if g.rank == self.root else inputs[g.rank])

    async def reduce_scatter(self, g):
        inputs = self.inputs((g.size, *self.shape))
        expected = reduced([whole[g.rank, ...] for whole in inputs], self.op)
        form = self.own.choice(["new", "out", "flat", "own slice"]) if self.shape else "new"
        if form in ("new", "out"):
            out = self.blank(self.shape) if form == "out" else None
            return await self.call(g.reduce_scatter, inputs[g.rank], out, expected, op=self.op)
        rows = self.shape[0]
        x = self.put(inputs[g.rank].reshape(g.size * rows, *self.shape[1:]))
        out = self.blank(self.shape) if form == "flat" else x[g.rank * rows : (g.rank + 1) * rows]
        self.check(await g.reduce_scatter(x, self.op, out), expected)

    async def broadcast(self, g):
        inputs = self.inputs(self.shape)
        x = self.put(inputs[g.rank])
        assert await g.broadcast(x, self.root) is x
        self.check(x, inputs[self.root])

    async def broadcast_many(self, g):
        shapes = [
            self.shape,
            *((self.shared.choice([0, 1, 9, 3000]),) for _ in range(self.shared.choice([0, 3, 70]))),
        ]
        self.shared.shuffle(shapes)
        inputs = [self.inputs(shape) for shape in shapes]
        xs = [self.put(each[g.rank]) for each in inputs]
        for x, result, each in zip(xs, await g.broadcast_many(xs, self.root), inputs, strict=True):
            assert result is x
            self.check(x, each[self.root])

    async def all_gather(self, g):
        inputs = self.inputs(self.shape)
        expected = np.stack(inputs)
        if not self.shape or self.own.random() < 0.6:
            return await self.call(g.all_gather, inputs[g.rank], self.maybe_blank(expected.shape), expected)
        rows = self.shape[0]
        start = values_for(7, expected.shape, self.dtype)
        start[g.rank] = inputs[g.rank]
        out = self.put(start.reshape(g.size * rows, *self.shape[1:]))
        await g.all_gather(out[g.rank * rows : (g.rank + 1) * rows], out)
        self.check(out, np.concatenate(inputs))

    async def gather(self, g):
        inputs = self.inputs(self.shape)
        if g.rank != self.root:
            assert await g.gather(self.put(inputs[g.rank]), self.root) is None
        else:
            out = self.maybe_blank((g.size, *self.shape))
            await self.call(g.gather, inputs[g.rank], out, np.stack(inputs), root=self.root)

    async def scatter(self, g):
        whole = values_for(self.seed, (g.size, *self.shape), self.dtype)
        if g.rank == self.root:
            await self.call(
                g.scatter, whole, self.maybe_blank(self.shape), whole[g.rank, ...], root=self.root
            )
        else:
            self.check(await g.scatter(None, self.root, self.blank(self.shape)), whole[g.rank, ...])

    async def all_to_all(self, g):
        inputs = self.inputs((g.size, *self.shape))
        expected = np.stack([whole[g.rank, ...] for whole in inputs])
        await self.call(g.all_to_all, inputs[g.rank], self.maybe_blank(expected.shape), expected)

    def ragged(self, *identity):
        longest = self.shape[0] if self.shape else 2
        rows = random.Random(repr((self.seed, identity))).randint(0, longest)
        return values_for([self.seed, *identity], (rows, *self.shape[1:]), self.dtype)

    async def all_gather_v(self, g):
        results = await g.all_gather_v(self.put(self.ragged(g.rank)))
        for rank, result in zip(range(g.size), results, strict=True):
            self.check(result, self.ragged(rank))

    async def all_to_all_v(self, g):
        results = await g.all_to_all_v([self.put(self.ragged(g.rank, to)) for to in range(g.size)])
        for rank, result in zip(range(g.size), results, strict=True):
            self.check(result, self.ragged(rank, g.rank))

    async def ring(self, g):
        inputs, shift = self.inputs(self.shape), self.root
        to, origin = (g.rank + shift) % g.size, (g.rank - shift) % g.size
        x, y = self.put(inputs[g.rank]), self.blank(self.shape)
        await g.exchange(send=[(x, to)], recv=[(y, origin)], tag=self.seed)
        self.check(y, inputs[origin])


async def conform(group, seeds, library=None, kinds=REDUCING * 2 + MOVING, largest=2**21):
    """Runs one case for each seed, and returns the kinds of operation that it drew."""
    drawn = set()
    for seed in seeds:
        case = Case(group, library or Library(), seed, kinds, largest)
        try:
            await getattr(case, case.kind)(group)
        except Exception as error:
            error.add_note(f"rank {group.rank} of {group.size}, {case}")
            raise
        drawn.add(case.kind)
    return drawn
