"""One replication connection: a standby's WAL receiver, and the WAL sender at its other end.

Each end can outlive the other, as it does behind a cut link, until its timeout.
"""

from tests.simulation.volume import count_at, position_of, segment_start

_CONNECT_SECONDS = 5
_RECEIVER_TIMEOUT = 15
_SENDER_TIMEOUT = 20
_RECORDS_IN_SOCKET_BUFFER = 3


class Stream:
    def __init__(self, standby):
        self.standby, self.world = standby, standby.world
        self.settings = standby.settings
        self.pid = self.world.next_number()
        self.upstream = self._link = None
        self.has_receiver, self.has_sender = True, False
        self.has_caught_up = False
        start = position_of(standby.replayed)
        self.timeline = next((number for number, end in standby.history.forks if start < end), standby.history.timeline)
        self.sent = self.confirmed = 0
        # Before it has received anything it reports its own end as flushed, even where that is past a fork.
        self.flushed = standby.replayed
        self.stalled_since = None
        self._is_sending = self._is_reporting = False
        standby.later(standby.chance.uniform(0.004, 0.02), self._connect, 0)

    @property
    def is_streaming(self):
        return self.has_receiver and self.upstream is not None

    @property
    def is_listed(self):
        rule = self.upstream.sender_settings
        is_named = self.settings.application_name in rule.sync_standbys
        return bool(rule.synchronous_replicas and is_named and self.confirmed and not self.upstream.is_standby)

    @property
    def is_synchronous(self):
        return self.has_caught_up and self.is_listed

    @property
    def is_blocked(self):
        return self.stalled_since is not None and self.upstream.sendable - self.sent > _RECORDS_IN_SOCKET_BUFFER

    def is_configured_by(self, settings):
        mine = self.settings
        return (mine.endpoints, mine.application_name, mine.slot) == (
            settings.endpoints,
            settings.application_name,
            settings.slot,
        )

    def _connect(self, attempt):
        if not self.has_receiver:
            return
        if attempt == len(self.settings.endpoints):
            self._fail("cannot connect")
            return
        pod = self.world.network.resolve(self.settings.endpoints[attempt])
        server = pod and pod.server
        if not self.world.network.reaches_postgres(self.standby.pod, pod) or (server and server.hangs_new_connections):
            self.standby.later(_CONNECT_SECONDS, self._connect, attempt + 1)
        elif not server or not server.is_ready:
            self._connect(attempt + 1)
        elif problem := self._handshake(server):
            self._fail(problem)
        else:
            self._begin(server)

    def _handshake(self, upstream):
        own, theirs, slot = self.standby.data, upstream.data, self.settings.slot
        if own.system_id != theirs.system_id:
            return "the system identifiers differ"
        if upstream.timeline < self.timeline:
            return "the upstream is on an earlier timeline"
        if not self._fetch_histories(upstream):
            return "the upstream lacks a history file"
        if slot and slot not in theirs.slots:
            return "its slot does not exist"
        if slot and any(stream.settings.slot == slot for stream in upstream.senders):
            return "its slot is in use"
        # It asks from the start of a segment, so being ahead within that segment goes unnoticed.
        start, end = segment_start(self.standby.replayed), self._end(upstream)
        if end is None or start > end:
            return "its starting point is not in the upstream's history"
        return "the WAL that it needs has been removed" if start < theirs.oldest else None

    def _fetch_histories(self, upstream):
        own, theirs = self.standby.data.histories, upstream.data.histories
        for number in range(max(self.timeline, 2), upstream.timeline + 1):
            if number not in own:
                if number not in theirs:
                    return False
                own[number] = theirs[number]
        return True

    def _end(self, upstream):
        """How far the upstream can send on this stream's timeline."""
        if upstream.timeline == self.timeline:
            return upstream.sendable
        fork = upstream.data.history(upstream.timeline).end_of(self.timeline)
        return fork and count_at(fork)

    def _fail(self, problem):
        pod = self.standby.pod
        if pod.last_stream_problem != problem:
            pod.last_stream_problem = problem
            self.world.trace.note(pod.host, "[postgres] does not stream: %s", problem)
            self.standby.log()
        self.close_receiver()

    def _begin(self, upstream):
        standby = self.standby
        self.upstream, self.has_sender = upstream, True
        self._link = self.world.network.link(standby.pod.host, upstream.pod.host)
        self.sent = min(standby.replayed, self._end(upstream))
        standby.received = standby.replayed
        upstream.senders.append(self)
        self.world.streams.append(self)
        if standby.pod.last_stream_problem != "it is past the end of its timeline":
            standby.pod.last_stream_problem = None
            words = "[postgres] streams timeline %d from %s as %r, from record %d"
            name = self.settings.application_name
            self.world.trace.note(standby.pod.host, words, self.timeline, upstream.pod.host, name, standby.replayed)
        standby.log()
        self.advance()

    def _is_passable(self):
        standby, upstream = self.standby, self.upstream
        if self._link.is_postgres_cut or not (standby.pod.is_on and upstream.pod.is_on):
            return False
        is_receiver_stuck = self.has_receiver and (standby.is_halted or standby.pod.volume.is_stalled)
        return not is_receiver_stuck and not (self.has_sender and upstream.is_halted)

    def advance(self):
        """Does whatever is due. Called at every change that could make something due."""
        if not self.upstream or not (self.has_sender or self.has_receiver):
            return
        scheduler = self.world.scheduler
        if not self._is_passable():
            if self.stalled_since is None:
                self.stalled_since = since = scheduler.now
                self.standby.later(_RECEIVER_TIMEOUT, self._time_out, since, self.close_receiver)
                self.upstream.later(_SENDER_TIMEOUT, self._time_out, since, self.close_sender)
            return
        self.stalled_since = None
        if self.has_sender and self.has_receiver:
            self._exchange()
        elif not self._is_sending and not self._is_reporting:
            scheduler.after(self._link.stream_latency(), self.close_sender if self.has_sender else self.close_receiver)

    def _exchange(self):
        scheduler, upstream = self.world.scheduler, self.upstream
        end = self._end(upstream) or 0
        if self.flushed != self.confirmed and not self._is_reporting:
            self._is_reporting = True
            scheduler.after(self._link.stream_latency(), self._report, self.flushed)
        if self._is_sending:
            return
        if self.sent < upstream.data.oldest:
            self.close_sender()
        elif self.sent < end:
            self._is_sending = True
            scheduler.after(self._link.stream_latency(), self._receive, upstream.data.wal[self.sent : end])
            self.sent, self.has_caught_up = end, True
        else:
            self.has_caught_up = True
            if upstream.timeline != self.timeline and not self._is_reporting:
                self._end_timeline()

    def _end_timeline(self):
        standby = self.standby
        self._fetch_histories(self.upstream)
        target = standby.data.history(standby.data.newest_timeline(standby.history.timeline))
        if (target.end_of(self.timeline) or 0) < position_of(len(standby.data.wal)):
            self._fail("it is past the end of its timeline")
        else:
            self.close_receiver(retry_after=0)
        self.close_sender()

    def _time_out(self, since, close):
        if self.stalled_since == since:
            close()

    def _receive(self, records):
        self._is_sending = False
        standby, data = self.standby, self.standby.data
        if not self.has_receiver or not self._is_passable():
            self.sent = records[0].index
        elif standby.pod.volume.is_read_only:
            standby.end("cannot write to its volume")
        elif news := [record for record in records if record.index >= len(data.wal)]:
            self.flushed = news[-1].index + 1
            if news[0].previous is data.wal[-1]:
                data.wal += news
                data.flushed = standby.received = len(data.wal)
                standby.received_in_vain = 0
                for record in news:
                    record.received_by.append(standby.pod)
                standby.recover()
            else:
                # The receiver checks nothing, and confirms this. Only replay finds that it does not fit.
                standby.received_in_vain = self.flushed
                standby.later(0.02, self._fail, "the WAL that arrives does not continue its own")
        self.advance()

    def _report(self, flushed):
        self._is_reporting = False
        if self.has_sender and not self._link.is_postgres_cut and not self.upstream.is_halted:
            self.confirmed = flushed
            if self.settings.slot in self.upstream.data.slots:
                self.upstream.data.slots[self.settings.slot] = flushed
            self.upstream.note_sender_progress()
        self.advance()

    def close_receiver(self, retry_after=None):
        if self.has_receiver:
            self.has_receiver = False
            self.standby.note_receiver_gone(retry_after)
            if self.upstream:
                self.standby.log()
                self._note_closing()

    def close_sender(self):
        if self.has_sender:
            self.has_sender = False
            self.upstream.senders.remove(self)
            self.upstream.note_sender_progress()
            self._note_closing()

    def _note_closing(self):
        if self.has_sender or self.has_receiver:
            self.advance()
        elif self in self.world.streams:
            self.world.streams.remove(self)
