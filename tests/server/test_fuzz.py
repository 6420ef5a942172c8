"""A quick, seeded run of fuzz_protocol.py's checks."""

import random

from tests.server.fuzz_protocol import SEEDS, check_session, check_stream


def test_damaged_streams():
    chance = random.Random(0)
    for _ in range(3000):
        stream = bytearray(chance.choice(SEEDS) + chance.choice(SEEDS)[-chance.randrange(1, 60) :])
        for _ in range(chance.randrange(3)):
            stream[chance.randrange(len(stream))] = chance.randrange(256)
        check_stream(bytes(stream))


def test_requests_in_any_order():
    for seed in range(150):
        check_session(random.Random(seed).randbytes(800))
