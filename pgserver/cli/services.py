"""The protocols that the daemon speaks, and the places where it can keep its state."""

from pgserver.cli.idle_exit import IdleExit
from pgserver.cli.private import Private
from pgserver.persistence.etcd import EtcdStorage
from pgserver.persistence.sqlite import SqliteStorage
from pgserver.persistence.storage import Storage
from pgserver.protocols.http import HttpService
from pgserver.protocols.native import NativeService
from pgserver.protocols.pulse import PulseService
from pgserver.protocols.service import Service
from pgserver.protocols.torchstore.service import TorchService

SERVICES: list[type[Service]] = [
    NativeService,
    PulseService,
    HttpService,
    TorchService,
    IdleExit,
    Private,
]

STORAGES: list[type[Storage]] = [
    SqliteStorage,
    EtcdStorage,
]
