"""Stock DistributedDataParallel that outlives a killed rank and takes in its replacement. Needs scikit-learn.

    pgcomm run -n 3 --max-restarts 1 examples/elastic_ddp.py --kill-at 20

The survivors regroup and keep training. The new process joins them at a later step, and receives the model
and the state of the optimizer and the scheduler. No checkpoint is read, and no step is lost or applied twice.
"""

import argparse
import os
import signal
import time

import torch
from digits import BATCH_SIZE, HELD_OUT, Digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pgcomm
import pgcomm.torch


class Training:
    """All that a rank must have in order to take the next step."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)

    def share(self, g: pgcomm.blocking.Group) -> None:
        """Survivors come first in a new generation, so rank 0 has the latest state."""
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        ours = {name: part.state_dict() for name, part in parts.items()} if g.rank == 0 else None
        state = pgcomm.blocking.broadcast_state(g, ours, root=0)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        if self.scheduler.last_epoch != g.commits:
            raise SystemExit("every rank that had the model is gone")


def train(args: argparse.Namespace) -> Training:
    data, training, ddp = Digits(), Training(), None

    with pgcomm.blocking.join(min_size=1, max_size=args.ranks, settle=30) as g:
        while (step := g.commits) < args.max_steps:
            if step == args.kill_at and g.rank == 0 and g.generation == 0:
                print(f"step {step:4}  killing this process, rank 0 of the group")
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                if ddp is None:
                    training.share(g)
                    ddp = DistributedDataParallel(training.model, process_group=pgcomm.torch.process_group(g))
                    if g.rank == 0:
                        print(f"step {step:4}  training on {g.size} of {args.ranks} ranks")

                images, labels = map(torch.from_numpy, data.batch(step, g.rank, g.size))
                training.optimizer.zero_grad()
                # DDP averages over the ranks, whose shares of the batch may be unequal.
                loss = nn.functional.cross_entropy(ddp(images), labels, reduction="sum") * g.size / BATCH_SIZE
                loss.backward()
                g.commit()  # returns on every survivor, or raises on every survivor
            except pgcomm.GroupError as error:
                print(f"step {step:4}  {error}")
                g, ddp = g.regroup(), None
                continue

            training.optimizer.step()
            training.scheduler.step()
            # Finishing short-handed would leave a replacement on its way to start the job afresh.
            if g.commits >= args.steps and g.size == args.ranks:
                break
            time.sleep(args.pause)
            if g.waiting:
                g, ddp = g.regroup(), None

    images, labels = map(torch.from_numpy, data.held_out())
    accuracy = (training.model(images).argmax(1) == labels).sum() / HELD_OUT
    print(f"finished after {training.scheduler.last_epoch} steps with accuracy {accuracy:.1%}")
    return training


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--steps", type=int, default=200, help="stop after this many, once the group is whole")
    add("--max-steps", type=int, default=5000, help="stop after this many in any case")
    add("--kill-at", type=int, metavar="STEP", help="rank 0 kills itself at this step")
    add("--pause", type=float, default=0.03, help="seconds between steps, so that there is time to watch")
    add("--ranks", type=int, default=os.environ.get("WORLD_SIZE", 1), help="the full size of the group")
    train(parser.parse_args())
