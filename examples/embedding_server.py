"""An inference server that takes new weights while it answers. Needs aiohttp, torch and transformers.

    pgserver &
    python examples/embedding_server.py &
    curl 'localhost:8080/similarity?a=pgcomm&b=collective+communication'
    python examples/embedding_trainer.py
    curl 'localhost:8080/similarity?a=pgcomm&b=collective+communication'

Start as many servers as you like, each with its own --port, before or after the trainer.
"""

import argparse
import asyncio
import contextlib
import copy
import gc
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from embedding import MODEL, Embedder

import pgcomm


class Service:
    """One copy of the model answers while the other is overwritten, so no answer comes from mixed weights."""

    def __init__(self, model: Embedder) -> None:
        self._serving, self._spare = model, copy.deepcopy(model)
        self._version = 0
        self._worker = ThreadPoolExecutor(1)  # the only thread that uses the serving copy

    async def similarity(self, request: web.Request) -> web.Response:
        if not {"a", "b"} <= request.query.keys():
            raise web.HTTPBadRequest(text="give two sentences: /similarity?a=...&b=...\n")
        answer = self._worker.submit(self._answer, request.query["a"], request.query["b"])
        return web.json_response(await asyncio.wrap_future(answer))

    async def version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self._version})

    async def follow(self, updates: pgcomm.Subscription) -> None:
        async for update in updates:
            try:
                await update.receive(into=self._spare.state_dict())
            except pgcomm.GroupError as error:
                print(f"still serving version {self._version}: {error}", flush=True)
            else:
                await asyncio.wrap_future(self._worker.submit(self._swap, update.version))

    def _answer(self, a: str, b: str) -> dict[str, float]:
        return {"version": self._version, "similarity": self._serving.similarity(a, b)}

    def _swap(self, version: int) -> None:
        self._serving, self._spare, self._version = self._spare, self._serving, version


async def serve(args: argparse.Namespace) -> None:
    service = Service(Embedder(args.model))
    gc.freeze()  # a full collection over all that transformers has loaded would stall the loop
    application = web.Application()
    application.router.add_get("/similarity", service.similarity)
    application.router.add_get("/version", service.version)
    runner = web.AppRunner(application)
    await runner.setup()
    try:
        async with pgcomm.subscribe(args.url, job=args.job, name="embedder") as updates:
            await web.TCPSite(runner, "127.0.0.1", args.port).start()
            print(f"serving on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
            await service.follow(updates)
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--url", help="the daemon's address")
    parser.add_argument("--job", default="embedding")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args()))
