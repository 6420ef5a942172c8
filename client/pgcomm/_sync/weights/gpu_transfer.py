"""Moves a buffer between GPUs: over NCCL, or by CUDA IPC if both ends use the same one.

It is imported only once there is a GPU array. Call it in the feed's order.
"""

import asyncio
import contextlib
import functools
from typing import Any

from pgcomm._backends.gpu import driver, ipc
from pgcomm._backends.gpu.streams import for_any_thread, stream_handle
from pgcomm._runtime.work import Work
from pgcomm._sync.memory import View
from pgcomm._sync.weights.feed import DATA, HEADERS, Feed

POLL = 0.001

_uuid = functools.cache(driver.device_uuid)


def gpu_of(view: View) -> str:
    return _uuid(view.data.device.id)


async def send(feed: Feed, peer: int, buffer: View, their_gpu: str | None) -> Work[Any]:
    group, data = feed.group, buffer.data
    if their_gpu != gpu_of(buffer):
        group.send_object(None, peer, HEADERS)
        return group.send(data, peer, DATA, stream=_stream(buffer))
    driver.ignore_captures()
    with ipc.exported_buffer(data.device.id) as shared:
        shared.write(data.data.ptr, data.nbytes, _stream(buffer))
        await _until_idle(shared, feed)
        group.send_object(shared.handle, peer, HEADERS)
        await feed.finish(group.recv_object(peer, HEADERS))
    # A receiver that was given up on may have read the buffer's next contents. It never hears this.
    return group.send_object(True, peer, HEADERS)


async def receive(feed: Feed, peer: int, buffer: View) -> Work[Any]:
    group, data = feed.group, buffer.data
    if (handle := await feed.finish(group.recv_object(peer, HEADERS))) is None:
        return group.recv(data, peer, DATA, stream=_stream(buffer))
    driver.ignore_captures()
    if handle not in feed.opened:
        feed.opened[handle] = ipc.Buffer.open(data.device.id, handle)
        feed.cleanup.callback(_close, feed.opened[handle])
    feed.opened[handle].read(data.data.ptr, data.nbytes, _stream(buffer))
    await _until_idle(feed.opened[handle], feed)
    group.send_object(True, peer, HEADERS)
    return group.recv_object(peer, HEADERS)


async def _until_idle(shared: ipc.Buffer, feed: Feed) -> None:
    while not shared.is_idle() and feed.error is None:
        await asyncio.sleep(POLL)
    if feed.error is not None:
        raise feed.error


def _close(shared: ipc.Buffer) -> None:
    with contextlib.suppress(RuntimeError):  # the GPU has failed, which its next user is told
        shared.close()


def _stream(buffer: View) -> int:
    return for_any_thread(stream_handle(buffer.stream))
