"""The core's store against a naive model, through lost replies, cut connections and restarts."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from pgproto import messages as m
from tests.support.core import World

keys = st.sampled_from(["a", "ab", "b", "é"])
values = st.sampled_from([b"", b"1", b"-5", b"x"])
prefixes = st.sampled_from(["", "a", "ab"])
clients = st.integers(0, 2)
# What becomes of the reply to a write.
mishaps = st.sampled_from([None, None, "cut", "restart"])


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(batch_size=100)  # so that most transactions are staged
        self.clients = [self.world.client(liveness=math.inf) for _ in range(3)]
        self.values, self.expiries, self.owners, self.queue = {}, {}, {}, []
        self.readers = []  # (client, call, keys)
        self.popper = None  # one at a time, since a reconnect may change the order of several
        self.watches = []

    def write(self, index, message, mishap):
        client = self.clients[index]
        client.link.deaf = mishap is not None and not client.pending
        call = client.start(message)
        if client.link.deaf and mishap == "cut":
            client.disconnect()
            client.connect()
        elif client.link.deaf:
            self.restart()
        return call.reply

    def change(self, key, value):
        if value is None:
            del self.values[key]
            self.expiries.pop(key, None)
            self.owners.pop(key, None)
        else:
            self.values[key] = value
        for watch in self.watches:
            if key.startswith(watch["prefix"]):
                watch["due"].append((key, value))

    @rule(
        index=clients,
        items=st.dictionaries(keys, values, min_size=1, max_size=3),
        ttl=st.sampled_from([None, None, 5.0]),
        ephemeral=st.booleans(),
        mishap=mishaps,
    )
    def set(self, index, items, ttl, ephemeral, mishap):
        items = dict([items.popitem()]) if ttl or ephemeral else items  # the order of their going is open
        self.world.wait(2**-10)
        self.expire()
        assert self.write(index, m.Set(items, ttl, ephemeral), mishap) == m.Ok()
        for key, value in items.items():
            self.change(key, value)
            self.expiries[key] = self.world.now + (ttl or math.inf)
            self.owners[key] = index if ephemeral else None

    @rule(index=clients, key=keys, expected=st.none() | values, value=values, mishap=mishaps)
    def compare_set(self, index, key, expected, value, mishap):
        swaps = self.values.get(key) == expected
        assert self.write(index, m.CompareSet(key, expected, value), mishap) == m.Ok(swaps)
        if swaps:
            self.change(key, value)
            self.expiries[key], self.owners[key] = math.inf, None

    @rule(index=clients, key=keys, amount=st.integers(-3, 3), mishap=mishaps)
    def add(self, index, key, amount, mishap):
        reply = self.write(index, m.Add(key, amount), mishap)
        try:
            total = int(self.values.get(key, b"0")) + amount
        except ValueError:
            assert reply.code == "invalid"
        else:
            assert reply == m.Ok(total)
            self.change(key, str(total).encode())

    @rule(index=clients, key=keys, value=st.sampled_from([b"", b"x", b"-"]), mishap=mishaps)
    def append(self, index, key, value, mishap):
        assert self.write(index, m.Append(key, value), mishap) == m.Ok()
        self.change(key, self.values.get(key, b"") + value)

    @rule(index=clients, key=keys, mishap=mishaps)
    def delete(self, index, key, mishap):
        assert self.write(index, m.Delete(key), mishap) == m.Ok(key in self.values)
        if key in self.values:
            self.change(key, None)

    @rule(index=clients, wanted=st.lists(keys, max_size=3))
    def get(self, index, wanted):
        self.readers.append((self.clients[index], self.clients[index].start(m.Get(wanted)), wanted))

    @rule()
    def give_up_a_get(self):
        if self.readers:
            client, call, wanted = self.readers.pop(0)
            client.notify(m.Withdraw(call.id))
            assert call.reply.missing == [key for key in wanted if key not in self.values]

    @rule(index=clients, value=values, mishap=mishaps)
    def push(self, index, value, mishap):
        assert self.write(index, m.Push("a", value), mishap) == m.Ok()
        self.queue.append(value)

    @rule(index=clients, mishap=mishaps, put_back=st.booleans())
    def pop(self, index, mishap, put_back):
        if not self.queue:
            self.popper = self.popper or (self.clients[index], self.clients[index].start(m.Pop("a")))
            return
        item = self.write(index, m.Pop("a"), mishap)
        assert item.value == self.queue[0]
        if put_back:
            assert self.write(index, m.Push("a", item.value, item.ticket), mishap) == m.Ok()
        else:
            del self.queue[0]

    @rule(index=clients, prefix=prefixes, mishap=mishaps)
    def watch(self, index, prefix, mishap):
        number = self.clients[index].issued
        assert self.write(index, m.Watch(number, prefix), mishap) == m.Ok()
        due = sorted(item for item in self.values.items() if item[0].startswith(prefix))
        self.watches.append(
            {"client": self.clients[index], "id": number, "prefix": prefix, "due": due, "seen": 0}
        )

    @rule(which=st.integers(0, 5), most=st.integers(0, 3))
    def poll(self, which, most):
        if self.watches and (watch := self.watches[which % len(self.watches)])["due"]:
            changes = watch["client"].ask(m.Poll(watch["id"], watch["seen"])).changes
            assert [(change.key, change.value) for change in changes] == watch["due"]
            watch["seen"] += len(watch["due"][:most])
            del watch["due"][:most]

    @rule(index=clients)
    def replace_a_client(self, index):
        client = self.clients[index]
        owned = [key for key, owner in self.owners.items() if owner == index]
        for key in owned[1:]:
            self.delete(index, key, None)
        assert client.ask(m.Goodbye()) == m.Ok()
        self.watches = [watch for watch in self.watches if watch["client"] is not client]
        self.readers = [reader for reader in self.readers if reader[0] is not client]
        self.popper = None if self.popper and self.popper[0] is client else self.popper
        for key in owned[:1]:
            self.change(key, None)
        self.clients[index] = self.world.client(liveness=math.inf)

    @rule(seconds=st.sampled_from([1.0, 4.5]))
    def wait(self, seconds):
        self.world.wait(seconds)
        self.expire()

    def expire(self):
        for key, when in sorted(self.expiries.items(), key=lambda item: item[1]):
            if when <= self.world.now:
                self.change(key, None)

    @rule()
    def restart(self):
        self.world.restart()
        for client in self.clients:
            client.connect()

    @invariant()
    def all_agrees(self):
        self.waits_end_when_they_can()
        self.the_contents_agree()

    def waits_end_when_they_can(self):
        for reader in list(self.readers):
            _, call, wanted = reader
            if all(key in self.values for key in wanted):
                assert call.reply == m.Ok([self.values[key] for key in wanted])
                self.readers.remove(reader)
            else:
                assert call.reply is None
        if self.popper and self.queue:
            assert self.popper[1].reply.value == self.queue.pop(0)
            self.popper = None
        assert not self.popper or self.popper[1].reply is None

    def the_contents_agree(self):
        present = self.clients[0].value(m.Keys())
        assert present == sorted(self.values)
        assert self.clients[0].value(m.Get(present)) == [self.values[key] for key in present]
        held = [*self.values.items(), *(("a", item) for item in self.queue)]
        (job,) = self.clients[0].value(m.ListJobs())
        assert (job["keys"], job["bytes"]) == (len(held), sum(len(k.encode() + v) for k, v in held))

    def teardown(self):
        quota = self.world.daemon.jobs["job"].quota
        self.clients[0].ask(m.DeleteJob("job"))
        self.world.commit()
        assert len(self.world.records) == 1, "only the daemon's own record may stay"
        assert (quota.keys, quota.bytes, quota.pending, quota.backlog) == (0, 0, 0, 0)


TestStore = StoreMachine.TestCase
TestStore.settings = settings(max_examples=60, stateful_step_count=50)
