"""`_channel.pyi` has the signatures. After a change, `python scripts/blocking_stub.py` writes it again."""

from pgcomm._api.channel import Channel as AsyncChannel
from pgcomm.blocking._wrap import Closing, operation, waits


class Channel(Closing[AsyncChannel]):
    """`pgcomm.Channel`, with each operation waiting for its result. Ctrl-C cancels it.

    With `wait=False` an operation returns its `Work` instead, which has `wait()`.
    """

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self.__wrapped__.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.__wrapped__.size

    all_reduce = operation(AsyncChannel.all_reduce)
    reduce = operation(AsyncChannel.reduce)
    broadcast = operation(AsyncChannel.broadcast)
    broadcast_many = operation(AsyncChannel.broadcast_many)
    all_gather = operation(AsyncChannel.all_gather)
    gather = operation(AsyncChannel.gather)
    scatter = operation(AsyncChannel.scatter)
    reduce_scatter = operation(AsyncChannel.reduce_scatter)
    all_to_all = operation(AsyncChannel.all_to_all)
    all_gather_v = operation(AsyncChannel.all_gather_v)
    all_to_all_v = operation(AsyncChannel.all_to_all_v)
    all_gather_object = operation(AsyncChannel.all_gather_object)
    gather_object = operation(AsyncChannel.gather_object)
    broadcast_object = operation(AsyncChannel.broadcast_object)
    barrier = operation(AsyncChannel.barrier)
    send = operation(AsyncChannel.send)
    recv = operation(AsyncChannel.recv)
    send_object = operation(AsyncChannel.send_object)
    recv_object = operation(AsyncChannel.recv_object)
    exchange = operation(AsyncChannel.exchange)
    close = waits(AsyncChannel.close)
