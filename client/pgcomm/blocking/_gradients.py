from typing import Any

from pgcomm._runtime.work import block
from pgcomm._sync import gradients
from pgcomm.blocking._group import Group, unwrap
from pgcomm.blocking._wrap import Wrapper


class GradientSync(Wrapper[gradients.GradientSync]):
    """`pgcomm.GradientSync`, with `finish` waiting for its result."""

    def ready(self, name: str, gradient: Any) -> None:
        """Hand over a gradient, or None if this rank did not use the parameter. It does not wait."""
        self.__wrapped__.ready(name, gradient)

    def finish(self) -> dict[str, Any]:
        """Wait for the averages, and return them by name: in place where this rank gave a gradient."""
        return block(self.__wrapped__.finish())


def gradient_sync(
    group: Group, params: gradients.Parameters, *, bucket_bytes: int | None = None
) -> GradientSync:
    """Prepare to average the gradients of `params`; see `pgcomm.gradient_sync`."""
    inner = unwrap(group, "gradient_sync")
    return GradientSync(block(gradients.gradient_sync(inner, params, bucket_bytes=bucket_bytes)))
