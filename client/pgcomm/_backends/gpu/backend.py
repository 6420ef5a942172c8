"""The GPU back end of one group: from checked calls to launches."""

from collections.abc import Sequence
from typing import Any, cast

from cupy.cuda import runtime

from pgcomm._backends.gpu import driver, plans
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.collectives import Collectives
from pgcomm._backends.gpu.gpus import Gpus
from pgcomm._backends.gpu.launch import Launch, launch_of, streams_before
from pgcomm._backends.gpu.messages import Messages
from pgcomm._backends.gpu.plans import Pattern, Plan
from pgcomm._backends.gpu.streams import Capturing, mark_caller_stream, stream_handle
from pgcomm._backends.host.backend import HostBackend
from pgcomm._backends.interface import Call, Options, Transfer, roles_in
from pgcomm._base.arrays import Array, describe
from pgcomm._base.signature import Signature, signature_of_many
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.steps import Steps


class GpuBackend:
    def __init__(self, gpus: Gpus, host: HostBackend, name: str) -> None:
        self._gpus, self._host, self._lane = gpus, host, host.lane
        self._collectives = Collectives(gpus, host, name)

    def collective(self, kind: str, call: Call, options: Options, key: object) -> AnyOperation:
        signature = call.signature(kind, options.label)
        if kind in ("all_gather_v", "all_to_all_v"):
            return self._ragged(kind, signature, call, options)
        form = call.signature(kind, None).digest
        pattern = plans.pattern_of(kind, call, self._lane.rank, self._lane.size)
        operation = self._start(signature, form, [call], [pattern], call.result, options)
        known, arrays = self._collectives.forms.get(form), plans.arrays_of(call)
        one_library = len({type(array) for array in arrays}) == 1
        if key is not None and one_library and known is not None and known.device == arrays[0].gpu:
            self._host.keep_plan(key, _Repeat(self._collectives, signature, form, pattern, call).start)
        return operation

    def several(self, name: str, kind: str, calls: Sequence[Call], options: Options) -> AnyOperation:
        """Collectives of one kind, root and reduction, as one operation and one NCCL group."""
        first = calls[0]
        shapes = tuple([(call.lead.element, call.shape) for call in calls])
        signature, unlabelled = (
            signature_of_many(name, label, "cuda", shapes, first.root, first.reduction)
            for label in (options.label, None)
        )
        patterns = [plans.pattern_of(kind, call, self._lane.rank, self._lane.size) for call in calls]
        results = [call.result for call in calls]
        return self._start(signature, unlabelled.digest, calls, patterns, results, options)

    def broadcast_many(self, arrays: list[Array], root: int, options: Options) -> AnyOperation:
        calls = []
        for array in arrays:
            source, target = (array, None) if root == self._lane.rank else (None, array)
            calls.append(Call(array, array.data.shape, source, target, root))
            calls[-1].result = array.original
        return self.several("broadcast_many", "broadcast", calls, options)

    def messages(
        self, kind: str, transfers: Sequence[Transfer], tag: int, result: Any, options: Options, key: object
    ) -> AnyOperation:
        return Messages(self._gpus, self._lane, kind, options).start(transfers, tag, result)

    def _start(
        self,
        signature: Signature,
        form: int,
        calls: Sequence[Call],
        patterns: Sequence[Pattern],
        result: Any,
        options: Options,
    ) -> AnyOperation:
        arrays, collectives = [array for call in calls for array in plans.arrays_of(call)], self._collectives
        with self._gpus.lock:  # so that the form stays as it is
            known = collectives.forms.get(form)
            plan = plans.collectives(calls, patterns, arrays[0].gpu if known is None else known.device)
            try:
                launch = launch_of(arrays, options.stream, plan)
            except Capturing:
                stream = arrays[0].stream if options.stream is None else options.stream
                if len(streams_before(arrays, options.stream)) > 1:
                    raise ValueError("in a CUDA graph, all arrays of a call must follow one stream") from None
                streams = [array.current_stream for array in arrays]
                return collectives.capture(signature, form, plan, stream, streams, result, options.timeout)
            nbytes = sum(call.nbytes for call in calls)
            return collectives.start(signature, form, launch, nbytes, result, options.timeout)

    def _ragged(self, kind: str, signature: Signature, call: Call, options: Options) -> AnyOperation:
        """The lengths come from the peers, so it is never a repeat."""
        host, results = self._host, list[Any]()
        sources = cast(list[GpuArray], [call.source] if kind == "all_gather_v" else call.sources)
        outs = cast(list[GpuArray], [] if kind == "all_gather_v" else call.targets)

        def plan_for(operation: AnyOperation) -> Steps[Plan]:
            if kind == "all_gather_v":
                rows = yield from host.all_gather_counts(operation, len(sources[0].data))
                return plans.all_gather_v(sources[0], self._lane.rank, rows, results)
            return plans.all_to_all_v(
                sources, outs, (yield from host.agree_on_rows(operation, call)), results
            )

        launch, nbytes = (
            launch_of(sources + outs, options.stream, []),
            sum(each.data.nbytes for each in sources),
        )
        return self._collectives.start(signature, None, launch, nbytes, results, options.timeout, plan_for)


class _Repeat:
    """The core's plan for calls like one that has been checked: contiguous arrays of one library and GPU."""

    def __init__(
        self, collectives: Collectives, signature: Signature, form: int, pattern: Pattern, call: Call
    ) -> None:
        lead = cast(GpuArray, call.lead)
        self._collectives, self._signature, self._form, self._pattern = collectives, signature, form, pattern
        self._gpu, self._streams, self._nbytes = lead.gpu, (lead.library_stream(),), call.nbytes
        source, target, self._result, self._allocate = roles_in(call)
        self._source, self._target = (target if source == 2 else source), (source if target == 2 else target)
        self._op = call.given[2]  # the key has its address, which no other object may then take

    def start(self, x: Any, out: Any, of_x: Any, of_out: Any, timeout: float, stream: Any) -> AnyOperation:
        """`of_x` and `of_out` are from `describe`. They keep the memory even if a tensor is given other."""
        gpu = self._gpu
        chosen = self._streams[0]() if stream is None else stream
        handle = stream_handle(chosen)
        if self._allocate is not None:
            out = self._new_result()
            of_out = describe(out)
        buffers, result = (of_x, of_out), (x, out, None)[self._result]
        calls = self._pattern(buffers[self._source][0], buffers[self._target][0])
        try:
            after = [mark_caller_stream(gpu, handle)]
        except Capturing:
            return self._collectives.capture(
                self._signature, self._form, calls, chosen, self._streams, result, timeout
            )
        if self._allocate is not None and stream is not None:  # its memory's last user is on the current one
            after.append(mark_caller_stream(gpu, stream_handle(self._streams[0]())))
        launch = Launch(gpu, after, self._streams, calls, buffers)
        return self._collectives.start(self._signature, self._form, launch, self._nbytes, result, timeout)

    def _new_result(self) -> Any:
        assert self._allocate is not None
        if runtime.getDevice() == self._gpu:
            return self._allocate()
        with driver.on_device(self._gpu):
            return self._allocate()
