"""The forms in which a `ProcessGroup`'s methods take their arguments, such as `reduce(tensor, 0, op=MAX)`."""

from typing import Any, NamedTuple

import torch.distributed as dist

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


class Form(NamedTuple):
    depths: tuple[int, ...]  # of the first arguments: 0 is a tensor, 1 a list of them, 2 a list of lists
    options: type | None  # of the last argument
    short: str  # the names of those after the tensors, when no options are given

    def in_full(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments as a back end gets them."""
        tensors, rest = map(_nested, arguments, self.depths), list(arguments[len(self.depths) :])
        names, given = self.short.split(), dict(keywords)
        if rest and type(rest[-1]) is self.options:
            given["opts"] = rest.pop()
        if len(arguments) < len(self.depths) or len(rest) > len(names) or given.keys() - {*names, "opts"}:
            raise TypeError(f"expected the tensors, and then options or {', '.join(names) or 'nothing'}")
        given.update(zip(names, rest, strict=False))
        plain = [given[name] for name in names if name not in _FIELDS]
        if self.options is None:
            return (*tensors, *plain)
        options = given.get("opts") or self.options()
        for name, field in _FIELDS.items():
            if (value := given.get(name)) is not None:
                setattr(
                    options, field, dist.ReduceOp(value) if type(value) is dist.ReduceOp.RedOpType else value
                )
        return (*tensors, *plain, options)


def _nested(tensors: Any, depth: int) -> Any:
    if not isinstance(tensors, list | tuple):
        return [tensors] if depth else tensors
    if depth == 2 and tensors and not isinstance(tensors[0], list | tuple):
        return [list(tensors)]
    return list(tensors)
