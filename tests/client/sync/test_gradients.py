import asyncio
import itertools
import random

import ml_dtypes
import numpy as np
import pytest

import pgcomm

LAYOUTS = {"row-major": (0, 1, 2, 3), "column-major": (3, 2, 1, 0), "channels-last": (0, 2, 3, 1)}


def laid_out(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def model():
    params = {
        f"{name}.{np.dtype(dtype).name}": laid_out(np.zeros((3, 4, 5, 6), dtype), order)
        for name, order in LAYOUTS.items()
        for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64)
    }
    odd = {"scalar": (), "empty": (0, 3), "vector": (7,), "large": (700, 300)}
    return params | {name: np.zeros(shape, np.float32) for name, shape in odd.items()}


def gradient_of(params, name, rank, step):
    """Multiples of 3, so that the average of three ranks is exact in every dtype."""
    numbers = np.random.default_rng([list(params).index(name), rank, step])
    gradient = np.empty_like(params[name])
    gradient[...] = 3 * numbers.integers(-9, 9, gradient.shape)
    return gradient


def is_unused(name, rank, step):
    return name == "vector" or random.Random(f"{name} {rank} {step}").random() < 0.2


async def averages_in_any_order(g):
    params = model()
    for bucket_bytes in (None, 1, 4096, 2**30):
        sync = await pgcomm.gradient_sync(g, params, bucket_bytes=bucket_bytes)
        for step in range(3):
            names = random.Random(g.rank * 10 + step).sample(list(params), len(params))
            given = {
                name: None if is_unused(name, g.rank, step) else gradient_of(params, name, g.rank, step)
                for name in names
            }
            for count, name in enumerate(names):
                sync.ready(name, given[name])
                if count == 3 + 5 * g.rank:  # the caller's own collectives fall anywhere among the buckets
                    loss = g.all_reduce(np.ones(1))
            averages = await sync.finish()
            assert (await loss)[0] == g.size
            assert list(averages) == list(params)
            for name, average in averages.items():
                users = [rank for rank in range(g.size) if not is_unused(name, rank, step)]
                total = sum(gradient_of(params, name, rank, step).astype(complex) for rank in users)
                assert np.all(average.astype(complex) == total / g.size), (name, bucket_bytes, step)
                assert given[name] is None or average is given[name]
                assert (average.shape, average.dtype) == (params[name].shape, params[name].dtype)
                assert average.strides == params[name].strides


def test_every_layout_dtype_and_bucket_size_in_a_different_order_on_each_rank(ranks):
    ranks(3).run(averages_in_any_order)


async def other_layout_than_the_parameter(g):
    values = np.arange(12.0).reshape(3, 4)
    for bucket_bytes in (1, None):
        params = {"a": np.zeros((3, 4), order="F"), "b": np.zeros((3, 4))}
        sync = await pgcomm.gradient_sync(g, params, bucket_bytes=bucket_bytes)
        sync.ready("a", np.array(values * g.rank, order="CF"[g.rank]))
        sync.ready("b", np.repeat(values * g.rank, 2, axis=1).astype("<>"[g.rank] + "f8")[:, ::2])
        for average in (await sync.finish()).values():
            np.testing.assert_array_equal(average, values / 2)


def test_a_gradient_need_not_lie_like_its_parameter(ranks):
    ranks(2).run(other_layout_than_the_parameter)


async def reduces_before_finish(g):
    params = {name: np.zeros(1000) for name in "abc"}
    sync = await pgcomm.gradient_sync(g, params, bucket_bytes=1)
    # The first step expects the reverse of `params`. Later ones expect the order of the first.
    for order, awaited in (("acb", "c"), ("acb", "a")):
        gradients = {name: np.full(1000, 2.0 * g.rank) for name in params}
        for name in order:
            sync.ready(name, gradients[name])
            while name == awaited and gradients[name][-1] != 1:  # computing, with no call into the library
                pass
        await sync.finish()


def test_buckets_are_reduced_while_the_caller_computes(ranks):
    ranks(2).run(reduces_before_finish)


def weights(**changes):
    params = {"conv": np.zeros((2, 3, 4, 5), np.float16), "up": np.zeros((4, 6)), "down": np.zeros((4, 6))}
    return {name: array for name, array in (params | changes).items() if array is not None}


DIFFERENCES = {
    "channels": (weights(conv=np.zeros((2, 4, 5, 3), np.float16).transpose(0, 3, 1, 2)), "layout"),
    "columns": (weights(up=np.zeros((4, 6), order="F")), "layout"),
    "shape": (weights(up=np.zeros((6, 4))), "shape"),
    "dtype": (weights(conv=np.zeros((2, 3, 4, 5), ml_dtypes.bfloat16)), "dtype"),
    "swapped": ({name: weights()[name] for name in ("conv", "down", "up")}, "name"),
    "fewer": (weights(down=None), "name"),
    "more": (weights(extra=np.zeros(1)), "name"),
}
WORDS = {
    "channels": ["'conv'", "row-major", "channels-last"],
    "columns": ["'up'", "row-major", "column-major"],
    "shape": ["'up'", "(4, 6)", "(6, 4)"],
    "dtype": ["'conv'", "passed float16", "passed bfloat16"],
    "swapped": ["'up'", "'down'"],
    "fewer": ["'down'", "no more parameters"],
    "more": ["'extra'", "no more parameters"],
}


async def differ(g, case, odd_rank):
    with pytest.raises(pgcomm.MismatchError) as caught:
        await pgcomm.gradient_sync(g, DIFFERENCES[case][0] if g.rank == odd_rank else weights())
    with pytest.raises(pgcomm.GroupError):
        await g.barrier()
    return caught.value


def test_a_difference_between_ranks_is_a_mismatch_on_all(ranks):
    three = ranks(3)
    for case, odd_rank in zip(DIFFERENCES, itertools.cycle([2, 0])):
        for error in three.run(differ, case, odd_rank):
            assert (error.ranks, error.field) == ([odd_rank], DIFFERENCES[case][1])
            assert all(word in str(error) for word in WORDS[case]), error


async def differ_in_strides_that_mean_nothing(g):
    pointwise = np.zeros((8, 4, 1, 1))
    sync = await pgcomm.gradient_sync(g, {"w": laid_out(pointwise, (0, 2, 3, 1)) if g.rank else pointwise})
    sync.ready("w", pointwise + g.rank)
    assert np.all((await sync.finish())["w"] == 0.5)


def test_strides_of_axes_of_length_one_do_not_count(ranks):
    ranks(2).run(differ_in_strides_that_mean_nothing)


async def forget_and_regroup(g):
    params = weights()
    sync = await pgcomm.gradient_sync(g, params)
    await g.store.barrier("set up", g.size)  # or a slow peer would get the error from gradient_sync
    for name in params:
        if (g.rank, name) != (1, "up"):
            sync.ready(name, np.ones_like(params[name]))
    with pytest.raises(ValueError if g.rank == 1 else pgcomm.PeerError, match="without a gradient for 'up'"):
        await sync.finish()

    g = await g.regroup()
    for name in params:
        sync.ready(name, None)
    with pytest.raises(pgcomm.GroupError):
        await sync.finish()
    sync = await pgcomm.gradient_sync(g, params)
    for name in params:
        sync.ready(name, np.full_like(params[name], g.rank))
    assert all(np.all(average == 1) for average in (await sync.finish()).values())


def test_a_forgotten_gradient_is_named_on_all_ranks_and_a_regroup_recovers(ranks):
    ranks(3).run(forget_and_regroup)


async def cancel_finish(g):
    sync = await pgcomm.gradient_sync(g, {"w": np.zeros(3)})
    await g.store.barrier("set up", g.size)
    if g.rank == 0:
        sync.ready("w", np.zeros(3))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sync.finish(), 0.01)
    with pytest.raises(pgcomm.PeerError, match="cancelled"):
        await g.barrier()


def test_cancelling_finish_ends_the_generation(ranks):
    ranks(2).run(cancel_finish)


async def two_like_models_out_of_step(g):
    syncs = [await pgcomm.gradient_sync(g, {"w": np.zeros(3)}) for _ in range(2)]
    syncs[g.rank].ready("w", np.ones(3))
    await syncs[g.rank].finish()


def test_two_syncs_of_like_models_are_never_averaged_with_each_other(ranks):
    assert {type(error) for error in ranks(2).errors(two_like_models_out_of_step)} == {pgcomm.MismatchError}


def misuse(g):
    for params, kind, words in [
        (None, TypeError, "must map names to arrays"),
        ([np.zeros(2)], TypeError, "pairs"),
        ({3: np.zeros(2)}, TypeError, "must be a str"),
        ({"w": [1.0]}, TypeError, "'w': expected a NumPy"),
        ({"w": np.zeros(2, int)}, TypeError, "'w' has dtype int64"),
        ([("w", np.zeros(2))] * 2, ValueError, "'w' twice"),
    ]:
        with pytest.raises(kind, match=words):
            pgcomm.blocking.gradient_sync(g, params)
    with pytest.raises(TypeError, match="needs a group from pgcomm.join"):
        pgcomm.gradient_sync(g, {})
    sync = pgcomm.blocking.gradient_sync(g, {"w": np.zeros(2)})
    for name, gradient, kind, words in [
        ("v", np.zeros(2), ValueError, "'v' is not among"),
        ("w", np.zeros(3), ValueError, r"'w' has shape \(3,\)"),
        ("w", np.zeros(2, np.float32), TypeError, "'w' has dtype float32"),
        ("w", np.broadcast_to(0.0, 2), ValueError, "'w': it is read-only"),
    ]:
        with pytest.raises(kind, match=words):
            sync.ready(name, gradient)
    sync.ready("w", np.full(2, float(g.rank)))
    with pytest.raises(ValueError, match="'w' has a gradient already"):
        sync.ready("w", np.zeros(2))
    assert sync.finish()["w"].tolist() == [0.5, 0.5]


async def call_without_awaiting(g):
    with pytest.raises(TypeError, match="must map names to arrays"):
        pgcomm.gradient_sync(g, None)
    with pytest.raises(ValueError, match="must pass the state"):
        pgcomm.broadcast_state(g, None)


def test_bad_arguments_are_refused_at_the_call(ranks):
    ranks(1).run(call_without_awaiting)


def test_bad_arguments_are_named_and_harmless(ranks):
    ranks(2).run(misuse)


def convolutions_against_one_process(g):
    import torch

    torch.set_num_threads(1)
    plain, last = torch.contiguous_format, torch.channels_last
    single, half, brain = torch.float32, torch.float16, torch.bfloat16
    for formats, dtypes, bucket_bytes in itertools.product(
        ([plain] * 4, [last, last, plain, plain], [last] * 4),
        ([single] * 4, [single, single, half, half], [brain] * 4),
        (1, 25 * 2**20),
    ):
        torch.manual_seed(0)
        shapes = [(16, 8), (32, 16), (16, 32), (8, 16)]
        ours = {
            f"conv{at}": (torch.randn(*shape, 2, 2) / 8).to(dtype).to(memory_format=form).requires_grad_()
            for at, (shape, form, dtype) in enumerate(zip(shapes, formats, dtypes, strict=True))
        }
        alone = {name: weight.detach().clone().requires_grad_() for name, weight in ours.items()}

        def loss(weights, x, y):
            for weight in weights.values():
                x = torch.nn.functional.conv2d(x.to(weight.dtype), weight)
            return torch.nn.functional.mse_loss(x.float(), y)

        sync = pgcomm.blocking.gradient_sync(g, ours, bucket_bytes=bucket_bytes)
        for micro_steps in (1, 2, 1):
            x, y = torch.randn(micro_steps, g.size, 2, 8, 8, 8), torch.randn(micro_steps, g.size, 2, 8, 4, 4)
            for micro_step in range(micro_steps):
                (loss(ours, x[micro_step, g.rank], y[micro_step, g.rank]) / micro_steps).backward()
            for name, weight in ours.items():
                sync.ready(name, weight.grad)
            sync.finish()
            loss(alone, x.flatten(0, 2), y.flatten(0, 2)).backward()
            for (name, weight), form in zip(ours.items(), formats, strict=True):
                assert weight.grad.is_contiguous(memory_format=form)
                tolerance = 1e-5 if dtypes[-1] is single else 3e-3
                torch.testing.assert_close(weight.grad, alone[name].grad, atol=tolerance, rtol=tolerance * 5)
                weight.grad = alone[name].grad = None


def test_torch_gradients_match_one_process_on_the_whole_batch(ranks):
    ranks(2).run(convolutions_against_one_process)
