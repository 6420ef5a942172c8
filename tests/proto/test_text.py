import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgproto.address import is_loopback, parse_address, parse_addresses
from pgproto.layout import from_blocks, to_blocks
from pgproto.text import is_ranges, parse_ranges, printable, ranges


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("pgcomm://head:7", "pgcomm://head:7"),
        ("head", "pgcomm://head:29600"),
        ("\ufeff TCP://Head.Example:7/ \r\n", "pgcomm://head.example:7"),
        ("PGCOMMS://head", "pgcomms://head:29600"),
        ("[::1]:7", "pgcomm://[::1]:7"),
        ("[fe80::1%eth0]", "pgcomm://[fe80::1%eth0]:29600"),
        ("a:1, b:2,\n", "pgcomm://a:1 pgcomm://b:2"),
        ("pgcomms://a:1,b:2, [::1]:3", "pgcomms://a:1 pgcomms://b:2 pgcomms://[::1]:3"),
        ("a:1, pgcomms://b:2", "pgcomms://a:1 pgcomms://b:2"),
        ("pgcomm://a:1,pgcomms://b:2", "pgcomm://a:1 pgcomms://b:2"),
    ],
)
def test_addresses_as_people_write_them(written, meant):
    assert " ".join(map(str, parse_addresses(written))) == meant


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("", "not an address"),
        ("::1:80", "in brackets"),
        ("[head]:1", "not an address"),
        ("a..b", "not an address"),
        ("head/job", "not an address"),
        ("http://head", "unknown scheme 'http'"),
        ("head:", "up to 65535"),
        ("head:65536", "up to 65535"),
    ],
)
def test_a_bad_address_says_what_to_change(written, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_address(written)


def test_loopback():
    hosts = ["127.8.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "10.0.0.1", "name"]
    assert list(filter(is_loopback, hosts)) == hosts[:3]


@given(st.sets(st.integers(0, 30)))
def test_ranks_survive_being_written_as_ranges(ranks):
    assert is_ranges(ranges(ranks)) and parse_ranges(ranges(ranks), 31) == sorted(ranks)


def test_ranges_are_short_and_never_give_more_ranks_than_there_are():
    assert ranges([7, 1, 0, 2]) == "0-2,7"
    assert parse_ranges("0-999999999,0-999999999", 3) == [0, 1, 2]
    assert parse_ranges("0,1,2,what follows is not even read", 3) == [0, 1, 2]


@given(st.lists(st.sampled_from("abcd")))
def test_a_layout_keeps_which_ranks_share_a_machine(machines):
    in_order = list(dict.fromkeys(machines))
    assert from_blocks(to_blocks(machines)) == [in_order.index(machine) for machine in machines]


def test_a_regular_layout_is_one_block():
    assert len(to_blocks(rank // 8 for rank in range(10_000))) == 1


def test_somebody_elses_text_becomes_one_plain_line():
    assert printable("é\n\x1b[2J\u202e") == r"é\n\x1b[2J\u202e"
    assert printable("x" * 10, limit=3) == "xxx..."
