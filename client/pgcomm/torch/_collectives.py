"""Starts torch's collectives on a group. Where the two differ in form, a temporary tensor stands between."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm.torch._reductions import Reduction, reduction_of
from pgcomm.torch._work import Started
from pgproto.text import printable

Timeout = float | None


class Collectives:
    def __init__(self, group: Group) -> None:
        self._group = group

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp, timeout: Timeout) -> list[Started]:
        if tensor.is_sparse:
            return self._sparse_all_reduce(tensor, op, timeout)
        how = self._reduction("all_reduce", op, tensor)
        if how.op is None:
            gathering = self._group.all_gather(tensor, label=how.label, timeout=timeout)
            return [Started(gathering, _fold_into(tensor, how))]
        source, out = (tensor, None) if how.factor is None else (how.scaled(tensor), tensor)
        return [Started(self._group.all_reduce(source, how.op, out, timeout=timeout))]

    def reduce(self, tensor: Tensor, root: int, op: dist.ReduceOp, timeout: Timeout) -> list[Started]:
        how, here = self._reduction("reduce", op, tensor), root == self._group.rank
        if how.op is None:
            gathering = self._group.gather(tensor, root, label=how.label, timeout=timeout)
            return [Started(gathering, _fold_into(tensor, how) if here else None)]
        source = how.scaled(tensor)
        work = self._group.reduce(source, root, how.op, timeout=timeout)
        return [Started(work, tensor.copy_ if here and source is not tensor else None)]

    def broadcast(self, tensor: Tensor, root: int, timeout: Timeout) -> list[Started]:
        return [Started(self._group.broadcast(with_a_dimension(tensor), root, timeout=timeout))]

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor, timeout: Timeout) -> list[Started]:
        with self._checking("all_gather"):
            self._require_one_for_each_rank(outputs, "the output list", tensor)
            _require_size(outputs[self._group.rank], "this rank's output", tensor.numel())
        if all(output.numel() == tensor.numel() for output in outputs):
            return [Started(self._group.all_gather(tensor, timeout=timeout), _copy_into(outputs))]
        sizes = str([output.numel() for output in outputs])
        label = f"sizes {printable(sizes, 100)}, CRC {zlib.crc32(sizes.encode()):08x}"  # so that they agree
        work = self._group.all_gather_v(_flat(tensor), label=label, timeout=timeout)
        return [Started(work, _copy_into(outputs))]

    def all_gather_single(self, output: Tensor, tensor: Tensor, timeout: Timeout) -> list[Started]:
        with self._checking("all_gather"):
            _require_size(output, "the output", self._group.size * tensor.numel())
            target, finish = _shaped_output(output, (self._group.size, *tensor.shape))
        return [Started(self._group.all_gather(tensor, target, timeout=timeout), finish)]

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int, timeout: Timeout) -> list[Started]:
        if root != self._group.rank:
            return [Started(self._group.gather(tensor, root, timeout=timeout))]
        with self._checking("gather"):
            self._require_one_for_each_rank(outputs, "gather_list", tensor)
            for output in outputs:
                _require_size(output, "a tensor of gather_list", tensor.numel())
        return [Started(self._group.gather(tensor, root, timeout=timeout), _copy_into(outputs))]

    def gather_single(self, output: Tensor, tensor: Tensor, root: int, timeout: Timeout) -> list[Started]:
        if root != self._group.rank:
            return self.gather([], tensor, root, timeout)
        with self._checking("gather"):
            _require_size(output, "the output", self._group.size * tensor.numel())
            target, finish = _shaped_output(output, (self._group.size, *tensor.shape))
        return [Started(self._group.gather(tensor, root, target, timeout=timeout), finish)]

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, timeout: Timeout) -> list[Started]:
        with self._checking("scatter"):
            rows = self._stack(inputs, "scatter_list", output) if root == self._group.rank else None
        return [Started(self._group.scatter(rows, root, output, timeout=timeout))]

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: dist.ReduceOp, timeout: Timeout
    ) -> list[Started]:
        with self._checking("reduce_scatter"):
            self._require_one_for_each_rank(inputs, "input_list", output)
            _require_size(output, "the output", inputs[self._group.rank].numel())
        if all(each.numel() == output.numel() for each in inputs):
            return self.reduce_scatter_single(output, self._stack(inputs, "input_list", output), op, timeout)
        sums = [each.detach().clone() for each in inputs]
        parts = [part for root, each in enumerate(sums) for part in self.reduce(each, root, op, timeout)]
        own = sums[self._group.rank]  # reshaping it may copy, so that waits until it is reduced
        return [*parts, Started(parts[-1].work, lambda _: output.copy_(own.reshape(output.shape)))]

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, op: dist.ReduceOp, timeout: Timeout
    ) -> list[Started]:
        how = self._reduction("reduce_scatter", op, tensor)
        with self._checking("reduce_scatter"):
            _require_size(tensor, "the input", self._group.size * output.numel())
            rows = how.scaled(tensor).detach().reshape(self._group.size, *output.shape)
        if how.op is None:
            swapping = self._group.all_to_all(rows, label=how.label, timeout=timeout)
            return [Started(swapping, _fold_into(output, how))]
        return [Started(self._group.reduce_scatter(rows, how.op, output, timeout=timeout))]

    def coalesced(
        self,
        kind: str,
        outputs: Sequence[Tensor],
        tensors: Sequence[Tensor],
        op: dist.ReduceOp,
        timeout: Timeout,
    ) -> list[Started]:
        """`all_reduce`, `all_gather` or `reduce_scatter` of single tensors: on a GPU, one NCCL group."""
        pairs = list(zip(outputs, tensors, strict=True))
        on_gpu = all(each.is_cuda and not each.is_sparse for each in tensors)
        hows = [self._reduction(kind, op, each) for each in tensors] if on_gpu else []
        if len({how.op for how in hows}) != 1 or hows[0].op is None:
            start: Callable[[Tensor, Tensor], list[Started]] = {
                "all_reduce": lambda _, tensor: self.all_reduce(tensor, op, timeout),
                "all_gather": lambda output, tensor: self.all_gather_single(output, tensor, timeout),
                "reduce_scatter": lambda output, tensor: self.reduce_scatter_single(
                    output, tensor, op, timeout
                ),
            }[kind]
            return [part for pair in pairs for part in start(*pair)]
        size, arrays, copies = self._group.size, [], []
        with self._checking(kind):
            for (output, tensor), how in zip(pairs, hows, strict=True):
                source, target = how.scaled(tensor), output
                if kind == "all_gather":
                    _require_size(output, "the output", size * tensor.numel())
                    target, copy = _shaped_output(output, (size, *tensor.shape))
                    copies += [functools.partial(copy, target)] if copy else []
                elif kind == "reduce_scatter":
                    _require_size(tensor, "the input", size * output.numel())
                    source = source.detach().reshape(size, *output.shape)
                arrays.append((source, target))
        work = scope_of(self._group).dispatcher.coalesced(kind, arrays, hows[0].op, timeout)
        return [Started(work, (lambda _: [copy() for copy in copies]) if copies else None)]

    def all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], timeout: Timeout
    ) -> list[Started]:
        with self._checking("all_to_all"):
            self._require_one_for_each_rank(inputs, "the input list", inputs[0])
            self._require_one_for_each_rank(outputs, "the output list", inputs[0])
        read = {each.untyped_storage().data_ptr() for each in inputs if each.numel()}
        direct = all(
            each.is_contiguous() and each.untyped_storage().data_ptr() not in read for each in outputs
        )
        # With `out`, the operation itself fails if the ranks' sizes do not fit.
        out = [_flat(each) if direct else each.new_empty(each.numel()) for each in outputs]
        work = self._group.all_to_all_v([_flat(each) for each in inputs], out, timeout=timeout)
        return [Started(work, None if direct else _copy_into(outputs))]

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], timeout: Timeout
    ) -> list[Started]:
        with self._checking("all_to_all"):
            inputs = self._split(tensor, splits, "the input")
            outputs = self._split(output, output_splits, "the output")
        if splits or output_splits:
            return self.all_to_all(outputs, inputs, timeout)
        with self._checking("all_to_all"):
            _require_size(output, "the output", tensor.numel())
            rows = tensor.detach().reshape(self._group.size, *inputs[0].shape)
            target, finish = _shaped_output(output, rows.shape)
        return [Started(self._group.all_to_all(rows, target, timeout=timeout), finish)]

    def _sparse_all_reduce(self, tensor: Tensor, op: dist.ReduceOp, timeout: Timeout) -> list[Started]:
        with self._checking("all_reduce"):
            if op != dist.ReduceOp.SUM:
                raise ValueError(f"sparse tensors take only ReduceOp.SUM, not {op.op.name}")
        ours, label = tensor.detach().coalesce(), f"sparse {tuple(tensor.shape)}"
        indices = self._group.all_gather_v(ours.indices().T, label=label, timeout=timeout)
        values = self._group.all_gather_v(ours.values(), label=label, timeout=timeout)
        places: list[Tensor] = []

        def add_up(parts: list[Tensor]) -> None:
            # A sparse copy gives the tensor new indices and values, which must be of its own kind.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    torch.cat(places).T, torch.cat(parts), tensor.shape, check_invariants=False
                )
                tensor.copy_(total.coalesce())

        return [Started(indices, places.extend), Started(values, add_up)]

    @contextlib.contextmanager
    def _checking(self, kind: str) -> Iterator[None]:
        """A call that is refused here still takes its turn, as one that the group refuses does."""
        try:
            yield
        except Exception as error:
            scope_of(self._group).dispatcher.refuse(kind, error)
            raise

    def _reduction(self, kind: str, op: dist.ReduceOp, tensor: Tensor) -> Reduction:
        try:
            return reduction_of(op, tensor.dtype)
        except TypeError:
            with self._checking(kind):
                raise

    def _require_one_for_each_rank(self, tensors: Sequence[Tensor], name: str, like: Tensor) -> None:
        if len(tensors) != self._group.size:
            raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {self._group.size} ranks")
        for each in tensors:
            if each.dtype != like.dtype:
                raise TypeError(f"{name} has a tensor of {each.dtype}, where {like.dtype} is needed")

    def _stack(self, tensors: Sequence[Tensor], name: str, like: Tensor) -> Tensor:
        self._require_one_for_each_rank(tensors, name, like)
        for each in tensors:
            _require_size(each, f"a tensor of {name}", like.numel())
        return torch.stack([each.detach().reshape(like.shape) for each in tensors])

    def _split(self, tensor: Tensor, lengths: list[int], name: str) -> list[Tensor]:
        size, rows = self._group.size, len(tensor)
        if not lengths and rows % size:
            raise ValueError(f"{name} has {rows} rows, which do not divide among {size} ranks")
        if lengths and (len(lengths) != size or sum(lengths) != rows):
            raise ValueError(f"{name} needs {size} split sizes that add up to its {rows} rows, not {lengths}")
        return list(tensor.detach().split(lengths or [rows // size] * size))


def _copy_into(outputs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
    def copy(results: Sequence[Tensor]) -> None:
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result.reshape(output.shape))

    return copy


def with_a_dimension(tensor: Tensor) -> Tensor:
    """Programs send a scalar into a tensor of one element, and so does torch's own pipelining."""
    return tensor if tensor.ndim else tensor.detach().view(1)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)


def _require_size(tensor: Tensor, name: str, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{name} has {tensor.numel()} elements, but must have {count}")


def _shaped_output(output: Tensor, shape: Sequence[int]) -> tuple[Tensor, Callable[[Tensor], object] | None]:
    """`output` in another shape: a view, or else a new tensor and what copies that back."""
    if output.is_contiguous():
        return output.detach().view(shape), None
    return output.new_empty(shape), lambda result: output.copy_(result.view(output.shape))


def _fold_into(output: Tensor, how: Reduction) -> Callable[[Tensor], object]:
    fold = how.fold
    assert fold is not None
    return lambda rows: output.copy_(fold(rows))
