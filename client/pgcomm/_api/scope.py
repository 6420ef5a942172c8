"""What stands behind a group, a subgroup or a channel: its lane, what was made from it, and its closing."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pgcomm._api.dispatch import Dispatcher
from pgcomm._membership.generation import Generation
from pgcomm._membership.membership import Membership
from pgcomm._runtime.background import Task
from pgcomm._runtime.work import Work, finished, until_done
from pgcomm.errors import Error, restate

if TYPE_CHECKING:
    from pgcomm._backends.gpu.backend import GpuBackend
    from pgcomm._backends.gpu.gpus import Gpus

H = TypeVar("H")


class Scope:
    def __init__(
        self,
        membership: Membership,
        generation: Generation,
        parent: "Scope | None" = None,
        name: str = "",
        ranks: Sequence[int] = (),
        is_group: bool = True,
        again: str = "",
    ) -> None:
        self.membership = membership
        self.generation = generation
        self.parent = parent
        self.lane = generation.lane(name + again, ranks or range(generation.formed.size))
        self.store = generation.store(name + again) if is_group else None
        self.dispatcher = Dispatcher(generation, self.lane, self.gpu_backend)
        self._making = threading.RLock()  # a signal handler may come in between
        self._children: dict[str, tuple[Scope, Any]] = {}  # with what the user has of each
        self._reopened: Counter[str] = Counter()
        self._name = name
        self._gpus: Gpus | None = None
        self._gpu_backend: GpuBackend | None = None

    def child(self, name: str, ranks: Sequence[int], is_group: bool, wrap: Callable[["Scope"], H]) -> H:
        """The same one for the same name, until it is closed."""
        with self._making:
            if name not in self._children:
                # One that is made again after a close must not meet the old one's links.
                again = f" ({self._reopened[name]})" if name in self._reopened else ""
                scope = Scope(self.membership, self.generation, self, name, ranks, is_group, again)
                self._children[name] = scope, wrap(scope)
                self._groups_changed()
            return self._children[name][1]  # type: ignore[no-any-return]

    def family(self) -> list["Scope"]:
        with self._making:
            return [self, *(each for child, _ in list(self._children.values()) for each in child.family())]

    def unusable(self) -> Error | None:
        if (failure := self.generation.engine.failure) is not None:
            return restate(failure)
        return Error("this group is closed") if self.lane.closed else None

    def close(self, error: BaseException | None) -> Work[None]:
        """Tell the peers of `error` if there is one, else finish pending work first."""
        if self.membership.session.background.inherited:
            return finished(None)
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        family = self.family()
        for each in family:
            each.lane.close()
        stores = [each.store.__aexit__(None, error, None) for each in family if each.store is not None]

        async def close() -> None:
            cause = error
            try:
                await asyncio.gather(*stores, return_exceptions=True)
            except asyncio.CancelledError as cancelled:
                cause = cause or cancelled
                raise
            finally:
                await (self.membership.leave(cause) if self.parent is None else self._free(family, cause))

        return Task(close())

    async def _free(self, family: list["Scope"], error: BaseException | None) -> None:
        lanes, generation = {each.lane for each in family}, self.generation
        operations = [operation for operation in generation.engine.pending() if operation.lane in lanes]
        if error is not None:
            generation.blame_self(error)
        try:
            for operation in operations:
                await until_done(operation)
        except asyncio.CancelledError as cancelled:
            generation.blame_self(cancelled)
            raise
        finally:
            for operation in operations:
                await until_done(operation)
            assert self.parent is not None
            self.parent._forget(self)
            generation.retire(lanes)
        for lane in lanes:
            if lane.unseen is not None and error is None:
                lane.unseen.raise_if_unseen()

    def _forget(self, child: "Scope") -> None:
        with self._making:
            for name in [name for name, (scope, _) in self._children.items() if scope is child]:
                del self._children[name]
                self._reopened[name] += 1
        self._groups_changed()

    def gpus(self) -> "Gpus":
        """What the generation's groups share."""
        if self.parent is not None:
            return self.parent.gpus()
        from pgcomm._backends.gpu.gpus import Gpus

        with self._making:
            self._gpus = self._gpus or Gpus(
                self.generation, lambda: [each.lane for each in self.family() if each.store is not None]
            )
        return self._gpus

    def check_graphs(self) -> list[Work[None]]:
        """Work that ends if no replay of a CUDA graph has failed so far."""
        return self._gpus.devices.check_graphs() if self._gpus and self._gpus.steward.captured else []

    def gpu_backend(self) -> "GpuBackend":
        if self.store is None:
            raise TypeError("a channel takes host arrays only: run GPU operations on the group itself")
        if self._gpu_backend is None:
            gpus = self.gpus()
            from pgcomm._backends.gpu.backend import GpuBackend

            with self._making:
                self._gpu_backend = self._gpu_backend or GpuBackend(gpus, self.dispatcher.host, self._name)
        return self._gpu_backend

    def _groups_changed(self) -> None:
        if self.parent is not None:
            self.parent._groups_changed()
        elif self._gpus is not None:
            self._gpus.crossing = {}
