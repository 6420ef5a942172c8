"""One message of every kind, with every field away from its default."""

from pgproto import messages as m

SCOPE = m.Scope(3, "sub")
ENDPOINT = m.Endpoint("node-1", 4242, b"L" * 16, "10.0.0.1", 40000, "machine")
STEP = m.Step("lane", 7, {"operation": "all_reduce"}, "train.py:9", 1.5, "0-3", True)
WAITS = m.Waits("lane", "0-3", 7, bytes(16), True)
CALL = m.Call(5, "lane", {"operation": "all_reduce"}, "train.py:9")
READING = m.Reading(1.5, 2.5, 0.25)
TIMELINE = m.Timeline("world", 3, 1, "node-1", 4242, "clock", 9.5, [READING], bytes(64), 2, [CALL], [STEP])

EXAMPLES = [
    m.Hello("job", b"S" * 16, 30.0, "token", "instance", [5, 6], 8),
    m.Welcome("instance", "0.1.0", 1024, True, True, b"key"),
    m.Heartbeat(),
    m.Ack([5, 6]),
    m.Withdraw(5),
    m.Goodbye("raised KeyError"),
    m.Ok([b"v"]),
    m.Refused("withdrawn", "nobody has set 'k'", ["k"]),
    m.Set({"k": b"v"}, 2.5, True, SCOPE),
    m.CompareSet("k", b"old", b"new", 2.5, True, SCOPE),
    m.Add("k", -2, SCOPE),
    m.Append("k", b"v", SCOPE),
    m.Delete("k", SCOPE),
    m.Get(["k", "é"], False, SCOPE),
    m.Peek("k", SCOPE),
    m.Keys("p/", SCOPE),
    m.Push("q", b"v", 9, SCOPE),
    m.Pop("q", SCOPE),
    m.Item(b"v", 9),
    m.Barrier("b", 4, SCOPE),
    m.Watch(1, "p/", SCOPE),
    m.Poll(1, 2, SCOPE),
    m.Unwatch(1, SCOPE),
    m.Changes([m.Change("k", b"v"), m.Change("k", None)]),
    ENDPOINT,
    m.Join("world", ENDPOINT, 4, 4, 1, 0.5, 20.0, "run", {"numpy": "2.0"}),
    m.Regroup(3),
    m.Formed(3, 1, 4, b"secret", [m.Block(0, 2, 2)], "1,3", 17, {"numpy": {"2.0": "0-2", "2.1": "3"}}),
    m.Lookup(3, 1),
    m.Members(3),
    m.Arrive(3, "lane", 7, "0-3", "label", True),
    m.Committed(18, 2),
    m.Report(3, [STEP], [STEP], ["lane"], 2, "stacks", {"lane": 2}, [WAITS], TIMELINE),
    m.Inquire(2, True, True, 100),
    m.Pace(3, 0.25, 0.125, 1.5),
    m.Paced(2.5, 0.5),
    m.Stop("node-1", "its launcher got SIGTERM", [4242], [m.Exit(4242, "was killed by SIGTERM")]),
    m.Fault(3, "mismatch", "text", STEP, 2, STEP),
    m.Ended("mismatch", "words", 3, "1", "node-1", 4242, "text", "1-2", "shape", {"(2,)": "1"}),
    m.Probe(ENDPOINT),
    m.Gone(b"L" * 16),
    m.Explain(),
    m.Status("job", True, "0-9"),
    m.Trace("job", "world", "0-9", 100),
    m.ListJobs(),
    m.DeleteJob("job"),
]
