"""An FSDP2 trainer that learns from the servers' samples, and pushes each step's weights. rl_loop.py runs it.

The reward is a toy: the share of a sample's characters that are the letter e.
"""

import argparse
import json
import time
import urllib.request
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import pgcomm

PROMPTS = ["The best pet is", "Every evening, we", "My favourite food is"]


def sample(store: pgcomm.blocking.Store, servers: list[str], request: dict[str, Any]) -> dict[str, Any]:
    """From the first of `servers` that answers."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for id in servers:
        address = store.get(f"address/{id}").decode()
        try:
            with direct.open(f"{address}/generate", json.dumps(request).encode(), timeout=300) as response:
                return {"server": id, **json.load(response)}
        except OSError as error:
            print(f"server {id!r} does not answer: {error}", flush=True)
    raise SystemExit("no server answers")


def learn(model: torch.nn.Module, samples: dict[str, Any]) -> tuple[float, float]:
    """A policy gradient. Gives the mean reward, and how far the server's log-probabilities are from ours."""
    tokens = torch.tensor(samples["tokens"])
    prompts = torch.tensor([samples["prompt"]] * len(tokens))
    logits = model(torch.cat([prompts, tokens[:, :-1]], 1), logits_to_keep=tokens.shape[1]).logits
    gaps = logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0] - torch.tensor(samples["logprobs"])
    rewards = torch.tensor([text.count("e") / max(len(text), 1) for text in samples["texts"]])
    (-(rewards - rewards.mean())[:, None] * gaps.exp()).mean().backward()
    return rewards.mean().item(), gaps.abs().mean().item()


def train(args: argparse.Namespace) -> None:
    dist.init_process_group("pgcomm", init_method="pgcomm://")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part)
    model.reshard()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    with (
        pgcomm.blocking.join(name="trainer") as g,
        pgcomm.blocking.connect() as store,
        # A server's spare copy is two versions behind, and gets only the changes if that version is kept.
        pgcomm.blocking.publish(name="policy", group=g, keep=2) as publisher,
    ):
        for step in range(args.steps):
            start = time.perf_counter()
            publisher.push(model.state_dict(), version=step, dtype="bfloat16")
            held = time.perf_counter() - start

            # The first and the last step wait for all servers, only so that this demonstration shows them.
            wanted = args.servers if step in (0, args.steps - 1) else 1
            present = sorted(publisher.subscribers(wanted, version=step))
            turn = g.rank % len(present)
            request = {
                "prompt": PROMPTS[step % len(PROMPTS)],
                "seed": step * g.size + g.rank,
                "min_version": step,
            }
            samples = sample(store, present[turn:] + present[:turn], request)

            reward, gap = learn(model, samples)
            optimizer.step()
            optimizer.zero_grad()
            print(
                f"step {step}: pushed in {1e3 * held:.0f} ms; {samples['server']} sampled version "
                f"{samples['version']}, off by {gap:.3f}; reward {reward:.2f} for {samples['texts'][0]!r}",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--servers", type=int, default=1, help="how many to wait for")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    train(parser.parse_args())
