"""Times a training step of all-MiniLM-L6-v2 with gradient sync, beside torch's DDP over gloo.

    python benchmarks/gradient_sync.py

Every contender trains its own copy of the model, in the same processes and on the same batches, with one
thread for each rank. At the end their weights are compared. "After backward" is the time from the last
gradient until the averages are there: what overlap did not hide.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import model_bench
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pgcomm

DDP = "DDP over gloo"
ALONE = "no communication"


class Trainer:
    def __init__(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        self.model = self.forward = copy.deepcopy(model)
        self.synchronise: Callable[[], object] = lambda: None
        self.waits: list[float] = []
        self._tokens = tokens
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        for parameter in self.model.parameters():
            parameter.register_hook(self._note_gradient)

    def _note_gradient(self, gradient: torch.Tensor) -> None:
        self._last_gradient = time.perf_counter()

    def step(self) -> None:
        self._optimizer.zero_grad()
        self.forward(self._tokens).last_hidden_state.square().mean().backward()
        self.synchronise()
        self.waits.append(time.perf_counter() - self._last_gradient)
        self._optimizer.step()

    def with_ddp(self, **options: bool) -> "Trainer":
        self.forward = DistributedDataParallel(self.model, forward_sync_buffers=False, **options)
        return self

    def with_gradient_sync(self, g: pgcomm.blocking.Group, overlap: bool) -> "Trainer":
        parameters = dict(self.model.named_parameters())
        sync = pgcomm.blocking.gradient_sync(g, parameters)

        def all_at_the_end() -> None:
            for name, parameter in reversed(parameters.items()):
                sync.ready(name, parameter.grad)
            sync.finish()

        for name, parameter in parameters.items() if overlap else ():
            parameter.register_post_accumulate_grad_hook(lambda p, name=name: sync.ready(name, p.grad))
        self.synchronise = sync.finish if overlap else all_at_the_end
        return self


def be_one_rank(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    from transformers import AutoModel

    model_bench.start_gloo(g, args.as_rank)
    model = AutoModel.from_pretrained(model_bench.MODEL, add_pooling_layer=False).eval()  # no dropout
    torch.manual_seed(g.rank)
    tokens = torch.randint(model.config.vocab_size, (args.batch, args.tokens))
    trainers = {
        "gradient sync": Trainer(model, tokens).with_gradient_sync(g, overlap=True),
        "gradient sync, started after backward": Trainer(model, tokens).with_gradient_sync(g, overlap=False),
        DDP: Trainer(model, tokens).with_ddp(),
        f"{DDP}, `gradient_as_bucket_view`": Trainer(model, tokens).with_ddp(gradient_as_bucket_view=True),
        ALONE: Trainer(model, tokens),
    }
    times = model_bench.take_turns(g, {name: each.step for name, each in trainers.items()}, args.turns)
    for name in trainers.keys() - {ALONE}:
        torch.testing.assert_close(trainers[name].model.state_dict(), trainers[DDP].model.state_dict())
    dist.destroy_process_group()

    # The rank that ends its backward pass last waits least, and only for communication.
    waits = g.all_reduce(torch.tensor([each.waits for each in trainers.values()]), "min")
    if g.rank == 0:
        nbytes = sum(parameter.nbytes for parameter in model.parameters())
        print(
            f"{g.size} ranks, {nbytes / 1e6:.0f} MB of gradients, {args.batch} x {args.tokens} tokens each\n"
        )
        model_bench.print_table(
            ["", "step (ms)", "step / DDP's", "after backward (ms)"],
            (
                [
                    name,
                    f"{1e3 * step:.0f}",
                    f"{step / times[DDP]:.2f}",
                    f"{1e3 * statistics.median(wait):.1f}",
                ]
                for (name, step), wait in zip(
                    times.items(), waits[:, model_bench.WARM_UP :].tolist(), strict=True
                )
            ),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8, help="sequences on each rank")
    parser.add_argument("--tokens", type=int, default=32, help="in each sequence")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        with pgcomm.blocking.join() as group:
            be_one_rank(group, arguments)
    else:
        model_bench.launch(arguments.ranks)
