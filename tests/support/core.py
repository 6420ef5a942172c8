"""The daemon's core with no sockets, a made-up clock, and a dict for storage."""

import itertools

from pgproto import messages as m
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode
from pgserver.core.daemon import Daemon
from pgserver.core.limits import Limits
from pgserver.core.restore import restore


def through_the_wire(request_id, message):
    decoder = Decoder(NO_LIMIT)
    decoder.feed(PREAMBLE + encode(request_id, message))
    return decoder.next_frame()


class World:
    """Like the server, it commits before it lets output go, and leaves changes that are not urgent."""

    def __init__(self, access=None, records=(), now=1000.0, batch_size=2**19, **limits):
        self.now = now
        self.records = dict(records)
        self.clients = []
        self._limits, self._access = Limits(**limits), access
        self._batch_size = batch_size
        self.on_commit = lambda: None
        self._runs = itertools.count()
        self.restart()

    def restart(self, after=0.0):
        """As kill -9 and a new start. Clients stay away until they `connect`."""
        self.now += after
        for client in self.clients:
            client.link = None
        seed = b"%f %d" % (self.now, next(self._runs))
        self.daemon = Daemon(
            self.now, seed, limits=self._limits, access=self._access, batch_size=self._batch_size
        )
        restore(self.daemon, self.records)
        self.flush()

    def client(self, job="job", **hello):
        self.clients.append(Client(self, job, len(self.clients), hello))
        return self.clients[-1].connect()

    def group(self, size, **hello):
        members = [self.client(**hello) for _ in range(size)]
        joins = [member.join(rank, size) for rank, member in enumerate(members)]
        assert all(isinstance(join.reply, m.Formed) for join in joins)
        return members

    def wait(self, seconds):
        end = self.now + seconds
        while (due := self.daemon.clock.next_deadline) <= end:
            self.now = max(self.now, due)
            self.daemon.tick(self.now)
            self.flush()
        self.now = end

    def commit(self):
        self.daemon.writer.want_all()
        self._write()

    def flush(self):
        active, writer = self.daemon.agendas.active, self.daemon.writer
        while active or self._write():
            while active:
                agenda, _ = active.popitem()
                if agenda.due:
                    agenda.run(agenda.take_due_timers())
                while agenda.tasks:
                    agenda.advance()
                while agenda.outbox and not agenda.tasks:
                    if writer.ticket(agenda):
                        self._write()
                    link, request_id, message = agenda.outbox.popleft()
                    link.deliver(request_id, message and through_the_wire(request_id, message).message)

    def _write(self):
        """Returns whether there was anything to write."""
        wrote = False
        while not self.daemon.read_only and (batch := self.daemon.writer.next_batch()) is not None:
            for key, record in batch.items():
                self.records[key] = record
                if record is None:
                    del self.records[key]
            self.on_commit()
            self.daemon.writer.written()
            wrote = True
        return wrote


class Call:
    def __init__(self, request_id, message):
        self.id, self.message, self.reply = request_id, message, None


class Link:
    def __init__(self, client):
        self.client, self.deaf = client, False

    def deliver(self, request_id, message):
        if self.client.link is self and not self.deaf:
            self.client.receive(request_id, message)


class Client:
    """Follows the protocol's rules for resending, and answers inquiries."""

    def __init__(self, world, job, number, hello):
        self.world, self.job, self.hello = world, job, hello
        self.session = b"%16d" % number
        self.endpoint = m.Endpoint("host", number, self.session, "127.0.0.1", 1)
        self.link = self.instance = self.greeting = None
        self.pending, self.events = {}, []
        self.issued = 1
        self.waiting, self.waits = [], list  # what it says of generation 0 when it is asked

    def connect(self):
        self.link = Link(self)
        hello = m.Hello(self.job, self.session, instance=self.instance, **self.hello)
        hello.pending, hello.issued = list(self.pending), self.issued
        self._tell(1, hello)
        if isinstance(self.greeting, m.Welcome):
            self.instance = self.greeting.instance
            for call in list(self.pending.values()):
                self._tell(call.id, call.message)
        return self

    def disconnect(self):
        link, self.link = self.link, None
        self.world.daemon.disconnected(link, self.world.now)
        self.world.flush()

    def start(self, message):
        self.issued += 1
        call = self.pending[self.issued] = Call(self.issued, message)
        self._tell(call.id, message)
        return call

    def ask(self, message):
        return self.start(message).reply

    def value(self, message):
        reply = self.ask(message)
        assert isinstance(reply, m.Ok), reply
        return reply.value

    def notify(self, message):
        self._tell(0, message)

    def join(self, rank, size, least=None, **more):
        return self.start(m.Join("world", self.endpoint, least or size, size, rank, **more))

    def last(self, kind):
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    def receive(self, request_id, message):
        if message is None:
            self.link = None
        elif request_id == 1:
            self.greeting = message
        elif request_id:
            self.pending.pop(request_id).reply = message
        else:
            self.events.append(message)
            if isinstance(message, m.Inquire):
                waits = self.waits() if message.waits else []
                generation = 0 if self.waiting or waits else None
                self.notify(m.Report(generation, self.waiting, inquiry=message.inquiry, waits=waits))

    def _tell(self, request_id, message):
        if self.link is not None:
            self.world.daemon.receive(self.link, through_the_wire(request_id, message), self.world.now)
            self.world.flush()
