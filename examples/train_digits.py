"""Data-parallel training on handwritten digits. Needs scikit-learn, for the images.

    pgcomm run -n 4 examples/train_digits.py

Each rank computes gradients on its share of every batch, and all apply the average.
"""

import argparse
import asyncio
import time
from types import ModuleType

import numpy as np
from digits import HELD_OUT, Digits, Model

import pgcomm


def use_own_gpu() -> ModuleType:
    """Give each rank of a host a GPU of its own, under any launcher, and return CuPy."""
    try:
        import cupy

        gpus = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        raise SystemExit(f"--device cuda needs a GPU and CuPy (extra cuda12 or cuda13): {error}") from None
    cupy.cuda.Device(pgcomm.local_rank() % gpus).use()
    return cupy


async def accuracy(g: pgcomm.Group, model: Model, data: Digits) -> float:
    correct = np.array(model.count_correct(*data.held_out(g.rank, g.size)))
    await g.all_reduce(correct)
    return int(correct) / HELD_OUT


async def train(args: argparse.Namespace) -> None:
    async with pgcomm.join() as g:
        xp = use_own_gpu() if args.device == "cuda" else np
        data = Digits(xp)
        model = Model(seed=g.rank, xp=xp)
        await pgcomm.broadcast_state(g, model.weights, root=0)
        sync = await pgcomm.gradient_sync(g, model.weights)

        start = time.perf_counter()
        for step in range(args.steps):
            if step % 50 == 0:
                so_far = await accuracy(g, model, data)
                if g.rank == 0:
                    print(f"step {step:4}  accuracy {so_far:6.1%}")
            images, labels = data.batch(step, g.rank, g.size)
            for name, gradient in model.gradients(images, labels, g.size):
                sync.ready(name, gradient)
            model.update(await sync.finish())

        final = await accuracy(g, model, data)
        if g.rank == 0:
            print(f"{args.steps} steps in {time.perf_counter() - start:.1f} s, ranks: {g.size}")
            print(f"final accuracy on {HELD_OUT} held-out images: {final:.1%}")
            if args.save:
                xp.savez(args.save, **model.weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda: a GPU for each rank")
    parser.add_argument("--save", metavar="FILE.npz", help="where to write the trained weights")
    asyncio.run(train(parser.parse_args()))
