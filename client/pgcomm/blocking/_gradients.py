from typing import Any

from pgcomm._sync import gradients
from pgcomm._sync.script import block
from pgcomm.blocking._group import Group
from pgcomm.blocking._unwrap import unwrap


class GradientSync:
    """`pgcomm.GradientSync`, with `finish` waiting for its result."""

    def __init__(self, inner: gradients.GradientSync) -> None:
        self._inner = inner

    def ready(self, name: str, gradient: Any) -> None:
        """Hand over a gradient, or None if this rank did not use the parameter. It does not wait."""
        self._inner.ready(name, gradient)

    def finish(self) -> dict[str, Any]:
        """Wait for the averages, and return them by name: in place where this rank gave a gradient."""
        return block(self._inner._finish())


def gradient_sync(
    group: Group, params: gradients.Parameters, *, bucket_bytes: int | None = None
) -> GradientSync:
    """Prepare to average the gradients of `params`; see `pgcomm.gradient_sync`."""
    return GradientSync(block(gradients.start(unwrap(group, "gradient_sync"), params, bucket_bytes)))
