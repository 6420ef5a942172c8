"""Samples from a language model over HTTP, and takes new weights meanwhile. rl_loop.py runs it.

    pgcomm run --url URL -n 2 examples/rl_server.py --id pair --port 8080
    curl localhost:8080/generate -d '{"prompt": "The best pet is"}'

With several ranks, each holds and receives only its slice of every feed-forward layer.
"""

import argparse
import asyncio
import contextlib
import gc
import math
import os
import signal
from typing import Any

import torch
from aiohttp import web
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import pgcomm

SPLIT = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}  # the axis along which each is cut
SAMPLES = 3
SAMPLING = {
    "do_sample": True,
    "top_k": 0,
    "max_new_tokens": 8,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class Replica:
    """This rank's part of a Llama-like model. Its weights are random until a version arrives."""

    def __init__(self, source: str, g: pgcomm.Group) -> None:
        self.model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(source), dtype=torch.bfloat16
        )
        self.model.eval().requires_grad_(False)
        self.model.generation_config.eos_token_id = None  # all samples have one length
        self.weights: dict[str, Any] = self.model.state_dict()
        for name, layer in self.model.named_modules():
            if (axis := SPLIT.get(name.rpartition(".")[2])) is None:
                continue
            shape = layer.weight.shape
            start, end = (shape[axis] * rank // g.size for rank in (g.rank, g.rank + 1))
            layer.weight.data = layer.weight.narrow(axis, start, end - start).clone()
            self.weights[f"{name}.weight"] = pgcomm.Shard(
                layer.weight, (0, start) if axis else (start, 0), shape
            )
            if axis == 1:
                layer.register_forward_hook(lambda layer, inputs, output: g.all_reduce(output).wait())

    def sample(self, prompt: list[int], seed: int) -> dict[str, Any]:
        """All ranks draw the same tokens, from the same seed."""
        torch.manual_seed(seed)
        prompts = torch.tensor([prompt] * SAMPLES)
        output = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **SAMPLING)
        tokens = output.sequences[:, len(prompt) :]
        logprobs = torch.stack(output.logits, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        return {"tokens": tokens.tolist(), "logprobs": logprobs.tolist()}


class Server:
    """One copy of the model answers while the other is overwritten, so no answer comes from mixed weights."""

    def __init__(self, source: str, g: pgcomm.Group) -> None:
        self._g = g
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        self._serving, self._spare = Replica(source, g), Replica(source, g)
        self._version = -1
        self._swapped = asyncio.Condition()
        self._commands = asyncio.Queue[tuple[Any, asyncio.Future[Any] | None]]()  # on rank 0
        self._received = asyncio.Queue[int]()

    async def generate(self, request: web.Request) -> web.Response:
        """It starts no collective, so a client that disconnects cancels only its own wait."""
        try:
            body = await request.json()
            prompt = self._tokenizer.encode(body["prompt"], add_special_tokens=False)[-256:]
            seed, oldest = int(body.get("seed", 0)) % 2**32, int(body.get("min_version", 0))
        except (ValueError, KeyError, TypeError):
            prompt = []
        if not prompt:
            raise web.HTTPBadRequest(text='post {"prompt": "...", "seed": 0, "min_version": 0}\n')
        async with self._swapped:
            await self._swapped.wait_for(lambda: self._version >= oldest)
        answer = asyncio.get_running_loop().create_future()
        self._commands.put_nowait(([prompt, seed], answer))
        return web.json_response(await answer)

    async def run_commands(self) -> None:
        """The only task that uses the group. All ranks do what rank 0 says, in its order."""
        while True:
            command, answer = await self._commands.get() if self._g.rank == 0 else (None, None)
            command = await self._g.broadcast_object(command, timeout=math.inf)
            if command == "swap":
                await self._swap()
                continue
            result = await asyncio.to_thread(self._serving.sample, *command)
            if answer is not None and not answer.cancelled():
                texts = self._tokenizer.batch_decode(result["tokens"])
                answer.set_result(result | {"texts": texts, "prompt": command[0], "version": self._version})

    async def follow(self, updates: pgcomm.Subscription, kill_at: float) -> None:
        async for update in updates:
            try:
                await update.receive(self._spare.weights, progress=die if update.version >= kill_at else None)
            except pgcomm.GroupError as error:  # on all ranks, or on none
                print(f"still serving version {self._version}: {error}", flush=True)
                continue
            self._received.put_nowait(update.version)
            if self._g.rank == 0:
                self._commands.put_nowait(("swap", None))
            await self._received.join()

    async def _swap(self) -> None:
        self._version = await self._received.get()
        self._serving, self._spare = self._spare, self._serving
        self._received.task_done()
        async with self._swapped:
            self._swapped.notify_all()


def die(done: int, total: int | None) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


async def serve(args: argparse.Namespace) -> None:
    async with (
        pgcomm.join(name=f"server {args.id}") as g,
        contextlib.AsyncExitStack() as stack,
    ):
        server = Server(args.model, g)
        gc.freeze()  # a full collection over all that transformers has loaded would stall the loop
        if g.rank == 0:
            application = web.Application()
            application.router.add_post("/generate", server.generate)
            runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", args.port).start()
            store = await stack.enter_async_context(pgcomm.connect())
            await store.set(f"address/{args.id}", f"http://127.0.0.1:{runner.addresses[0][1]}".encode())
        async with (
            pgcomm.subscribe(name="policy", id=args.id, group=g) as updates,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(server.run_commands())
            tasks.create_task(server.follow(updates, args.kill_at))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--id", required=True, help="the name under which the trainer sees this server")
    parser.add_argument("--port", type=int, default=0, help="by default a free one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kill-at", type=int, default=math.inf, help="die while receiving this version")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args()))
