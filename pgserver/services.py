"""The protocols that the daemon speaks."""

from pgserver.native import NativeService
from pgserver.service import Service

SERVICES: list[type[Service]] = [
    NativeService,
]
