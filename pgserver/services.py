"""The protocols that the daemon speaks, and the places where it can keep its state."""

from pgserver.native import NativeService
from pgserver.service import Service
from pgserver.storage import Storage
from pgserver.storage.etcd import EtcdStorage
from pgserver.storage.sqlite import SqliteStorage
from pgserver.torchstore.service import TorchService
from pgserver.unused import ExitWhenUnused
from pgserver.web import WebService

SERVICES: list[type[Service]] = [
    NativeService,
    WebService,
    TorchService,
    ExitWhenUnused,
]

STORAGES: list[type[Storage]] = [
    SqliteStorage,
    EtcdStorage,
]
