"""Defaults that both sides know."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 29600

MAX_VALUE = 64 * 2**20
FRAME_OVERHEAD = 2**20  # room in a frame beside its largest value
MAX_HELLO = 2**20
