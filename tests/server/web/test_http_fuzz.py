import random

from tests.server.web.fuzz_http import SEEDS, Subject

PIECES = [b"\r\n", b"\n", b" ", b":", b"%", b"%ff", b"[", b"&", b"=", b"\x00", b"\xff", b"//", b"9" * 5000]


def mutated(generator):
    data = bytearray(generator.choice(SEEDS))
    for _ in range(generator.randint(0, 3)):
        at = generator.randrange(len(data))
        new = generator.choice([*PIECES, generator.randbytes(2), generator.choice(SEEDS)[at : at + 20]])
        data[at : at + generator.randint(0, 4)] = new
    return bytes(data)


async def test_any_bytes_get_one_whole_response_or_none_however_they_are_split():
    subject, generator = Subject(), random.Random(5)
    try:
        codes = {await subject.check(mutated(generator)) for _ in range(1000)}
    finally:
        subject.server.close()
    assert codes >= {None, 200, 400, 401, 404, 405}
