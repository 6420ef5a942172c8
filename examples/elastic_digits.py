"""Training that carries on when a rank is killed, and takes in its replacement. Needs scikit-learn.

    pgcomm run -n 3 --max-restarts 1 examples/elastic_digits.py --kill-at 20

The survivors regroup and keep training. The new process joins them at a later step and receives the weights.
No checkpoint is read, and no step is lost or applied twice.
"""

import argparse
import asyncio
import os
import signal

import numpy as np
from digits import HELD_OUT, Digits, Model

import pgcomm


async def train(args: argparse.Namespace) -> None:
    data = Digits()
    model = Model(seed=0)

    async with pgcomm.join(min_size=1, max_size=args.ranks, settle=30) as g:
        first_generation = g.generation
        sync = None
        while (step := g.commits) < args.max_steps:
            if step == args.kill_at and g.rank == 0 and g.generation == first_generation:
                print(f"step {step:4}  killing this process, rank 0 of the group")
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                if sync is None:
                    # Survivors come first, so rank 0 has the latest weights.
                    await pgcomm.broadcast_state(g, model.state(), root=0)
                    sync = await pgcomm.gradient_sync(g, model.weights)
                    if g.rank in g.newcomers and step > 0:
                        print(f"step {step:4}  joined as rank {g.rank} and received the weights")
                    if g.rank == 0:
                        print(f"step {step:4}  training on {g.size} of {args.ranks} ranks")

                for name, gradient in model.gradients(*data.batch(step, g.rank, g.size), g.size):
                    sync.ready(name, gradient)
                gradients = await sync.finish()
                correct = np.array(model.count_correct(*data.held_out(g.rank, g.size)))
                await g.all_reduce(correct)
                await g.commit()  # returns on every survivor, or raises on every survivor
            except pgcomm.GroupError as error:
                print(f"step {step:4}  {error}")
                g, sync = await g.regroup(), None
                continue

            accuracy = int(correct) / HELD_OUT
            # Finishing short-handed would leave a replacement on its way to start the job afresh.
            if accuracy >= args.target and g.size == args.ranks:
                break
            if g.rank == 0 and step % 20 == 0:
                print(f"step {step:4}  accuracy {accuracy:6.1%}")
            model.update(gradients)
            await asyncio.sleep(args.pause)
            if g.waiting:
                g, sync = await g.regroup(), None

        final = model.count_correct(*data.held_out()) / HELD_OUT
        print(f"finished after {step} steps with accuracy {final:.1%} on {HELD_OUT} held-out images")
        if args.save and g.rank == 0:
            np.savez(args.save, **model.weights)
    if final < args.target:
        raise SystemExit(f"the target of {args.target:.1%} was not reached in {args.max_steps} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--target", type=float, default=0.97, help="the held-out accuracy at which to stop")
    add("--max-steps", type=int, default=3000)
    add("--kill-at", type=int, metavar="STEP", help="rank 0 kills itself at this step")
    add("--pause", type=float, default=0.03, help="seconds between steps, so that there is time to watch")
    add("--ranks", type=int, default=os.environ.get("WORLD_SIZE", 1), help="the full size of the group")
    add("--save", metavar="FILE.npz", help="where to write the trained weights")
    asyncio.run(train(parser.parse_args()))
