"""Counts the bytes that weight sync moves between hosts, with a real model before and after an AdamW step.

    python benchmarks/weight_sync_hosts.py

Needs root and iproute2. The hosts are network namespaces, and the counts are those of their interfaces, with
all headers. The trainer's two ranks share a host and hold rows. Each server rank has a host of its own, and
holds columns. Every result is checked.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import pgcomm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.daemon import Daemon
from tests.support.network import Network
from tests.support.ranks import Process, Ranks, hear, say

TEXT = (
    "Collective communication lets processes sum, gather and broadcast arrays without a central server. " * 4
)


def save_two_versions(source: str, folder: Path) -> float:
    """Gives the share of the bfloat16 weights that differ between them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    for weight in model.parameters():
        # In the middle of a run they lie anywhere between two bfloat16 values. Fresh ones would change less.
        weight.data *= 1 + (torch.rand_like(weight) - 0.5) / 128
    optimizer, changed = torch.optim.AdamW(model.parameters(), lr=1e-6), 0
    before = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    for name, weight in model.named_parameters():
        versions = torch.stack([before[name], weight.detach().bfloat16()]).view(torch.int16)
        changed += int((versions[0] != versions[1]).sum())
        np.save(folder / name, versions.numpy())
    return changed / model.num_parameters()


def load(folder: Path, version: int, axis: int, g: pgcomm.blocking.Group) -> dict[str, pgcomm.Shard]:
    shards = {}
    for path in sorted(folder.iterdir()):
        whole = np.load(path, mmap_mode="r")[version].view(ml_dtypes.bfloat16, np.ndarray)
        start, end = (whole.shape[axis] * rank // g.size for rank in (g.rank, g.rank + 1))
        offset = [0] * whole.ndim
        offset[axis] = start
        shards[path.stem] = pgcomm.Shard(
            whole[..., start:end] if axis else whole[start:end], offset, whole.shape
        )
    return shards


def interface_bytes() -> np.ndarray:
    """Received and sent by this host."""
    (line,) = [line for line in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in line]
    return np.array(line.split(":")[1].split(), np.int64)[[0, 8]]


def train(g: pgcomm.blocking.Group, url: str, job: str, folder: Path, keep: int, servers: int) -> list[int]:
    sent = []
    with pgcomm.blocking.publish(url, job=job, group=g, keep=keep) as publisher:
        publisher.subscribers(servers)
        for version in (0, 1):
            state = load(folder, version, 0, g)
            hear()
            before = interface_bytes()
            publisher.push(state, version)
            publisher.subscribers(servers, version=version)
            sent.append(int((interface_bytes() - before)[1]))
            g.barrier()
    return sent


def serve(g: pgcomm.blocking.Group, url: str, job: str, folder: Path) -> list[float]:
    weights = {
        name: pgcomm.Shard(np.zeros_like(shard.array), shard.offset, shard.shape)
        for name, shard in load(folder, 0, -1, g).items()
    }
    kept, received = sum(shard.array.nbytes for shard in weights.values()), []
    with pgcomm.blocking.subscribe(url, job=job, group=g) as updates:
        for version in (0, 1):
            before = interface_bytes()
            say()
            next(updates).receive(weights)
            received.append((interface_bytes() - before)[0] / kept)
            for name, shard in load(folder, version, -1, g).items():
                assert np.array_equal(weights[name].array.view(np.int16), shard.array.view(np.int16))
    return received


def main(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        changed = save_two_versions(args.model, folder)
        nbytes = sum(np.load(path, mmap_mode="r")[0].nbytes for path in folder.iterdir())
        print(f"{nbytes / 1e6:.0f} MB of bfloat16, of which the step changes {changed:.2%}.\n")
        print("| servers | keep | version | the trainer sends / the model | most received / kept |")
        print("|---|---:|---:|---:|---:|")

        network = stack.enter_context(Network(args.hosts + 2))
        flags = "--allow-anonymous", "--log-level", "warning"
        url = stack.enter_context(Daemon(*flags, listen=f"{network.ipv4[0]}:0", prefix=network.prefix(0))).url
        places = [network.hosts[1], *network.hosts[1:]]
        processes = [stack.enter_context(Process(namespace=place)) for place in places]
        trainer, others = Ranks(url, processes[:2]), processes[2:]
        for size, keep in [(1, 0), (1, 1), (2, 1)]:
            job, servers = f"{size} {keep}", args.hosts // size
            serving = others[: servers * size]
            for first in range(0, len(serving), size):
                Ranks(url, serving[first : first + size]).start(serve, url, job, folder)
            trainer.start(train, url, job, folder, keep, servers)
            for _ in (0, 1):
                for process in serving:
                    process.hear()
                for process in trainer:
                    process.tell()
            sent = np.max([process.result() for process in trainer], axis=0) / nbytes
            received = np.max([process.result() for process in serving], axis=0)
            for version in (0, 1):
                cells = (
                    f"{servers} of {size} ranks",
                    keep,
                    version,
                    f"{sent[version]:.3f}",
                    f"{received[version]:.3f}",
                )
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hosts", type=int, default=8, help="of the servers")
    main(parser.parse_args())
