"""`init_method="pgcomm://host:port/job"`."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote

import torch.distributed as dist

from pgcomm._api.join import join
from pgcomm._base.settings import daemon_target
from pgcomm.errors import Error
from pgcomm.torch._errors import translated
from pgcomm.torch._options import default_liveness
from pgcomm.torch._store import DEFAULT_TIMEOUT, Adapter

_earlier: list[Adapter] = []


def rendezvous(
    url: str, timeout: timedelta = DEFAULT_TIMEOUT, **_: Any
) -> Iterator[tuple[Adapter, int, int]]:
    """The ranks join a group and use its store, so a job that is started again finds no stale keys."""
    daemon, job, rank, size = _parse(url)
    while _earlier and not dist.is_initialized():  # torch does not say when it is done with a store
        with contextlib.suppress(Error):
            _earlier.pop().close()
    limit = timeout.total_seconds()
    with translated():
        group = join(
            daemon,
            job=job,
            name="torch",
            rank=rank,
            size=size,
            join_timeout=limit,
            liveness=default_liveness(),
        ).wait()
    _earlier.append(Adapter(group.store, group.close, timeout))
    yield _earlier[-1], group.rank, group.size
    raise RuntimeError("pgcomm:// gives one rendezvous for each call of init_process_group")


def _parse(url: str) -> tuple[str | None, str | None, int | None, int | None]:
    """What the URL leaves out is None, and comes from the environment."""
    location, _, query = url.partition("?")
    scheme, _, rest = location.partition(":")
    # torch rewrites `pgcomm:///job` as `pgcomm:/job`.
    hosts, _, job = rest.removeprefix("//").partition("/")
    if not hosts and scheme == "pgcomms":  # it asks for TLS, whatever PGCOMM_URL says
        hosts = ",".join(address.host_and_port for address in daemon_target(None, None).addresses)
    daemon = ",".join(f"{scheme}://{host}" for host in hosts.split(",")) if hosts else None
    numbers: dict[str, int | None] = {"rank": None, "world_size": None}
    for name, value in parse_qsl(query):
        if name not in numbers or not value.removeprefix("-").isdecimal():
            raise ValueError(f"init_method {url!r} has {name}={value}: it takes only rank=N and world_size=N")
        numbers[name] = None if value == "-1" else int(value)
    return daemon, unquote(job.rstrip("/")) or None, numbers["rank"], numbers["world_size"]
