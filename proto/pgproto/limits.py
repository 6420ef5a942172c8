"""Defaults that both sides know."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 29600

MAX_VALUE = 64 * 2**20
FRAME_OVERHEAD = 2**20  # room in a frame beside its largest value
MAX_HELLO = 2**20
MOST_WAITS = 1600  # collectives of one lane, in a report's `waits`
MOST_WAITS_LANES = 8
MAX_TRACED = 16  # ranks, in one request
