import dataclasses
import itertools
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgproto import messages as m
from pgproto.errors import Cause, Code, ProtocolError
from pgproto.framing import LARGE, NO_LIMIT, PREAMBLE, Decoder, encode, header, pack_in_pieces
from pgproto.shape import Bounds
from tests.proto.examples import EXAMPLES

_lines = Path(__file__).with_name("golden-frames.txt").read_text().splitlines()[1:]
GOLDEN = {kind: bytes.fromhex(frame) for kind, frame in map(str.split, _lines)}


def decode(*pieces, max_frame=NO_LIMIT, bounds=None):
    decoder, messages = Decoder(max_frame, bounds or Bounds(32, 1000)), []
    for piece in pieces:
        decoder.feed(piece)
        while (frame := decoder.next_frame()) or decoder.working:
            messages += [frame.message] if frame else []
    return messages


def framed(*parts):
    body = msgpack.packb(parts)
    return PREAMBLE + len(body).to_bytes(4) + body


def test_every_message_has_its_golden_frame():
    assert PREAMBLE.hex() == "c150474300010001"
    assert {example.kind: encode(2, example) for example in EXAMPLES} == GOLDEN
    assert decode(PREAMBLE, *GOLDEN.values()) == EXAMPLES
    for kind, record in m.KINDS.items():
        fields = [field.name for field in dataclasses.fields(record)]
        name, request_id, content = msgpack.unpackb(GOLDEN[kind][4:])
        assert (name, request_id, list(content)) == (kind, 2, fields)


def test_the_specification_has_every_message_field_and_code(request):
    text = (request.config.rootpath / "docs/protocol.md").read_text()
    records = m.KINDS | {
        name: each
        for name, each in vars(m).items()
        if dataclasses.is_dataclass(each) and not hasattr(each, "kind")
    }
    for name, record in records.items():
        rows = [line for line in text.splitlines() if line.startswith(f"| `{name}` |")]
        assert any(all(f"`{field.name}`" in row for field in dataclasses.fields(record)) for row in rows), (
            name
        )
    assert all(f"`{word}`" in text for word in (*Code, *Cause))


def test_a_stream_may_be_split_at_any_byte():
    stream = PREAMBLE + b"".join(GOLDEN.values())
    assert decode(*(stream[at : at + 1] for at in range(len(stream)))) == EXAMPLES
    short = PREAMBLE + GOLDEN["hello"] + GOLDEN["set"]
    for at in range(len(short)):
        assert decode(short[:at], short[at:]) == [EXAMPLES[0], EXAMPLES[8]]


def test_large_values_are_sent_as_they_are_and_read_back_among_other_frames():
    value = bytes(range(256)) * (LARGE // 256)
    for message in (m.Ok([b"small", value, value]), m.Item(value, 1), m.Changes([m.Change("k", value)])):
        pieces = list(pack_in_pieces((message.kind, 2, message)))
        pieces.insert(0, header(sum(map(len, pieces))))
        assert any(piece is value for piece in pieces) and b"".join(pieces) == encode(2, message)
        assert decode(PREAMBLE + b"".join(pieces) + GOLDEN["heartbeat"]) == [message, m.Heartbeat()]


def test_what_a_later_release_adds_is_skipped():
    assert decode(framed("peek", 2, {"key": "k", "later": [1]})) == [m.Peek("k")]
    assert decode(framed("later", 2, {})) == [m.Unknown("later")]
    assert decode(b"\xc1PGC\0\1\0\x09", GOLDEN["heartbeat"]) == [m.Heartbeat()]


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (b"G", "does not speak"),
        (b"\xc1PGC\0\2\0\3", "versions 2 to 3.*upgrade"),
        (PREAMBLE + b"\0\0\4\1", "1025 bytes is over the limit"),
        (PREAMBLE + b"\0\0\0\0", "not valid msgpack"),
        (PREAMBLE + b"\0\0\0\2\xa1\xff", "not valid msgpack"),
        (framed("peek", 2), "kind, id, fields"),
        (framed("peek", -1, {}), "unsigned"),
        (framed("peek", 2, []), "must be a map"),
        (framed("peek", 2, {}), "key"),
        (framed("peek", 2, {"key": b"k"}), "Peek.key: expected str, got bytes"),
        (framed("add", 2, {"key": "k", "amount": True}), "expected int, got bool"),
        (framed("set", 2, {"items": {}, "ttl": float("nan")}), "seconds"),
        (framed("status", 2, {"ranks": "1-"}), "expected ranks"),
    ],
)
def test_what_is_not_the_protocol_is_an_error_that_says_why(stream, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        decode(stream, max_frame=1024)


scalars = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.sampled_from([0, 31, 32, 300, 70_000]).map(lambda size: "é" * (size // 2)),
    st.sampled_from([0, 1, 4, 16, 300, 70_000]).map(lambda size: b"\x91" * size),
    st.sampled_from([1, 3, 16, 300]).map(lambda size: msgpack.ExtType(1, b"\x91" * size)),
    st.just([[]] * 20),
    st.just(dict.fromkeys("abcdefghijklmnopq")),
)
documents = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=15
)


def measure(document):
    """Its nesting and its items."""
    if type(document) not in (list, dict):
        return 0, 1
    parts = list(map(measure, itertools.chain(*document.items()) if type(document) is dict else document))
    return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(items for _, items in parts)


@given(documents)
def test_the_shape_of_msgpack_is_measured_exactly(document):
    stream, (nesting, items) = framed("later", 2, document), measure(["later", 2, document])
    for bounds, over in [
        ((nesting, items), None),
        ((nesting - 1, items), "nesting"),
        ((nesting, items - 1), "items"),
    ]:
        assert decode(stream, bounds=Bounds(*bounds)) == [m.Unknown("later", over)]


def test_only_a_request_to_a_store_may_be_large():
    large = "x" * 2**21
    stream = PREAMBLE + encode(2, m.Fault(0, "peer", large)) + encode(3, m.Peek(large))
    assert decode(stream) == [m.Unknown("fault", "size"), m.Peek(large)]


def test_arrivals_that_differ_in_anything_but_their_id_are_told_apart():
    ids = [1, 127, 128, 255, 256, 2**16, 2**32 - 1, 2**32, 10]
    arrivals = [m.Arrive(0, "", 1, "0-1"), m.Arrive(1, "", 1, "0-1"), m.Arrive(0, "", 1, "0-1", "label")]
    sent = [(request, arrival) for arrival in arrivals * 2 for request in ids]
    decoder = Decoder(NO_LIMIT, Bounds(32, 1000))
    decoder.feed(PREAMBLE + b"".join(encode(*each) for each in sent))
    assert [frame[:2] for frame in iter(decoder.next_frame, None)] == sent
    with pytest.raises(ProtocolError, match="unsigned"):
        decode(PREAMBLE + encode(-1, arrivals[-1]))
