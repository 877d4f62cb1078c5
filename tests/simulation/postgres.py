"""One start of a fake PostgreSQL, from its launch until its processes are gone. It acts only on events.

It is faithful where the role protocol depends on it, also where that is unwelcome; such places have a comment.
"""

from agent.postgres.control_file import ClusterState
from agent.postgres.timelines import History
from tests.simulation.streaming import Stream
from tests.simulation.volume import LIMITS, is_on, position_of, segment_start

_CLEAN = (ClusterState.SHUT_DOWN, ClusterState.SHUT_DOWN_IN_RECOVERY)


class Server:
    def __init__(self, pod, settings, on_log, on_change):
        self.pod, self.world, self.data = pod, pod.world, pod.volume.data
        self.chance = pod.postgres_chance
        self.pid = self.world.next_number()
        self.log, self.on_change = on_log, on_change
        self.settings = settings
        """The `ReplicationSettings` that it has loaded."""
        self.sender_settings = settings
        """Those that its WAL senders go by. Each process loads a change in its own time."""
        self.loads = 0
        self.limits, self.limit_overrides = LIMITS, {}
        self.started_with, self.parameters = {}, {}
        """The user's parameters at its start, and at its last reload."""
        self.how_it_ended = None
        self.is_alive, self.is_standby = True, self.data.is_standby
        self.was_ready = self.is_stopping = self.is_frozen = self.has_refused_to_start = False
        self.is_postmaster_frozen = False
        self.is_paused = self.has_conflict = self.has_asked_for_wal = self.is_promoting = False
        self.history = History(0)
        """The timeline that a primary writes, or that a standby recovers towards."""
        self.replayed = self.received = self.received_in_vain = 0
        self.receiver, self.senders = None, []
        self.unconfirmed = []
        """Commits that are flushed here, and wait for replicas."""
        self._unloaded = self._retry = None
        self._is_replaying = self._has_left_recovery = self._has_shut_down = self._is_shutdown_held = False
        self._deferred = []
        self.after_io(self.chance.uniform(0.03, 0.25), self._start)

    @property
    def is_ready(self):
        return self.is_alive and self.was_ready and not self.is_stopping

    @property
    def is_writable(self):
        return self.is_ready and not self.is_standby

    @property
    def is_halted(self):
        return self.is_frozen or self.pod.is_paused

    @property
    def hangs_new_connections(self):
        return self.is_alive and (self.is_halted or self.is_postmaster_frozen)

    @property
    def timeline(self):
        """The one being written, or replayed."""
        return self.data.wal[self.replayed - 1].timeline if self.is_standby else self.history.timeline

    def later(self, delay, action, *args):
        return self.world.scheduler.after(delay, self._act, False, action, args)

    def after_io(self, delay, action, *args):
        return self.world.scheduler.after(delay, self._act, True, action, args)

    def signal(self, delay, action):
        """Through the postmaster."""
        if self.is_postmaster_frozen:
            self._deferred.append((False, self.signal, (delay, action)))
        else:
            self.later(delay, action)

    def _act(self, writes, action, args):
        if not self.is_alive:
            return
        if self.is_halted or (writes and self.pod.volume.is_stalled):
            self._deferred.append((writes, action, args))
        elif writes and self.pod.volume.is_read_only:
            self.end("cannot write to its volume")
        else:
            action(*args)

    def resume(self):
        """After a freeze or a stall has begun or ended."""
        deferred, self._deferred = self._deferred, []
        for entry in deferred:
            self.world.scheduler.after(0, self._act, *entry)

    def end(self, how):
        if not self.is_alive:
            return
        self.is_alive, self.how_it_ended = False, how
        self.world.trace.note(self.pod.host, "[postgres] %s", how)
        for stream in list(self.senders):
            stream.close_sender()
        if self.receiver:
            self.receiver.close_receiver()
        self.on_change()

    # Starting

    def _start(self):
        data = self.data
        if self.is_stopping:
            return
        self.history = data.history(data.newest_timeline(data.timeline) if self.is_standby else data.timeline)
        needed = data.wal[min(max(data.checkpoint.index + 1, data.min_recovery), len(data.wal)) - 1]
        if self.started_with.get("shared_preload_libraries") == "missing":
            self.has_refused_to_start = True
            self.end('could not access file "missing"')
            return
        if self.pod.is_postgres_broken or not is_on(self.history, needed):
            self.has_refused_to_start = True
            self.end("refuses to start" if self.pod.is_postgres_broken else "is not on the newest timeline's history")
            return
        data.cut_wal(data.end_on(self.history))
        data.flushed, data.has_backup_label = len(data.wal), False
        if self.is_standby:
            self._start_standby()
        elif data.state is ClusterState.SHUT_DOWN:
            self._open()
        else:
            data.state = ClusterState.IN_CRASH_RECOVERY
            self.after_io(self.chance.uniform(0.02, 0.4), self._end_crash_recovery)

    def _end_crash_recovery(self):
        if not self.is_stopping:
            self.data.min_recovery = self.data.min_recovery_timeline = 0
            self.checkpoint()
            self._open()

    def _open(self):
        self.data.state, self.was_ready = ClusterState.IN_PRODUCTION, True
        if self.limits != self.data.limits:
            self.flush(self.append("parameter change"))
        self.log()
        self.world.note_opening(self)

    def _start_standby(self):
        data = self.data
        if data.state not in (*_CLEAN, ClusterState.IN_ARCHIVE_RECOVERY):
            data.min_recovery, data.min_recovery_timeline = len(data.wal), data.wal[-1].timeline
        data.state = ClusterState.IN_ARCHIVE_RECOVERY
        # It answers queries from here on, and reports only this much, however much more it has confirmed.
        self.replayed = min(max(data.checkpoint.index + 1, data.min_recovery), len(data.wal))
        self._note_consistency()
        self.recover()

    def _note_consistency(self):
        if not self.was_ready and self.replayed >= self.data.min_recovery:
            self.was_ready = True
            self.log()

    @property
    def pending_restart(self):
        names = {*LIMITS, "shared_buffers", "shared_preload_libraries"} - self.limit_overrides.keys()
        return frozenset(name for name in names if self.parameters.get(name) != self.started_with.get(name))

    def reload(self, settings, parameters):
        self._unloaded = settings, parameters
        is_prompt = self.chance.random() < 0.9
        self.signal(self.chance.uniform(0.001, 0.01) if is_prompt else self.chance.random(), self._load)

    def _load(self):
        if self._unloaded:
            (self.settings, self.parameters), self._unloaded = self._unloaded, None
            self.loads += 1
            self.later(self.chance.uniform(0, 0.02), self._load_in_senders)
            self.log()
            self.recover()

    def _load_in_senders(self):
        self.sender_settings = self.settings
        self.release_commits()

    # The primary

    def append(self, kind):
        wal = self.data.wal
        wal.append(self.world.new_record(len(wal), self.history.timeline, kind, wal[-1]))
        wal[-1].limits = self.data.limits = self.limits
        return wal[-1]

    def commit(self):
        if self.is_writable and not self.is_halted:
            self.after_io(self.chance.uniform(0.0005, 0.003), self._flush_commit, self.append("commit"))

    def _flush_commit(self, record):
        self.flush(record)
        self.unconfirmed.append(record)
        self.release_commits()

    def flush(self, record):
        self.data.flushed = max(self.data.flushed, record.index + 1)
        self._send()

    def _send(self):
        for stream in tuple(self.senders):
            stream.advance()

    def release_commits(self):
        if not self.unconfirmed or not self.is_writable:
            return
        confirmed, number = len(self.data.wal), self.sender_settings.synchronous_replicas
        if number:
            flushed = sorted(stream.confirmed for stream in self.senders if stream.is_synchronous)
            confirmed = flushed[-number] if len(flushed) >= number else 0
        for record in [record for record in self.unconfirmed if record.index < confirmed]:
            self.unconfirmed.remove(record)
            self.world.invariants.on_acknowledgement(self, record, number)

    def checkpoint(self):
        """On a standby, a restartpoint."""
        data = self.data
        if self.is_standby:
            replayed = reversed(data.wal[data.checkpoint.index : self.replayed])
            data.checkpoint = next((record for record in replayed if record.kind == "checkpoint"), data.checkpoint)
            if self.replayed > data.min_recovery:
                data.min_recovery, data.min_recovery_timeline = self.replayed, self.timeline
        else:
            data.checkpoint = self.append("checkpoint")
            data.min_recovery = data.min_recovery_timeline = 0
            self.flush(data.checkpoint)
        self._recycle_wal()

    def _recycle_wal(self):
        data, shape = self.data, self.world.shape
        for name, first in data.slots.items():
            if first is not None and len(data.wal) - first > shape.slot_keeps:
                data.slots[name] = None
        kept = [first for first in data.slots.values() if first is not None]
        data.oldest = max(
            data.oldest, segment_start(min(data.checkpoint.index, len(data.wal) - shape.wal_keeps, *kept))
        )

    @property
    def sendable(self):
        if not self.is_standby:
            return self.data.flushed
        is_on_one_timeline = (
            self.received > self.replayed and self.data.wal[self.received - 1].timeline == self.timeline
        )
        return self.received if is_on_one_timeline else self.replayed

    # The standby

    @property
    def is_idle(self):
        """Replay has run out of WAL, and has no receiver to wait for."""
        return self.is_standby and self.replayed == len(self.data.wal) and not self.receiver and not self.is_paused

    @property
    def has_apply_delay(self):
        """One that outlasts the simulation."""
        return self.is_standby and not self.settings.ignores_apply_delay

    @property
    def is_delaying(self):
        return self.has_apply_delay and self.replayed == self._replayable(len(self.data.wal)) < len(self.data.wal)

    def _replayable(self, count):
        """The delay holds back only commits, and only between consistency and a promotion."""
        if not self.has_apply_delay or self.is_promoting:
            return count
        unreplayed = self.data.wal[max(self.replayed, self.data.min_recovery) : count]
        return next((record.index for record in unreplayed if record.kind == "commit"), count)

    def recover(self):
        """The startup process. It looks at its receiver, at history files and at a promotion only when it needs WAL."""
        if not self.is_standby or not self.replayed or self.is_stopping or self._has_left_recovery:
            return
        if self._is_replaying or (self.is_paused and not self.is_promoting) or not self.is_alive:
            return
        if self.replayed < len(self.data.wal):
            if not self.has_conflict and not self.is_delaying:
                self._is_replaying = True
                self.after_io(self.pod.replay_lag * self.chance.uniform(0.5, 1.5), self._replay, len(self.data.wal))
        elif self.is_promoting:
            self._has_left_recovery = True
            self.after_io(self.chance.uniform(0.002, 0.02), self._leave_recovery)
        elif not self.receiver:
            self._start_receiver()
        elif not self.receiver.is_configured_by(self.settings):
            self.receiver.close_receiver(retry_after=0)

    def _replay(self, count):
        self._is_replaying = False
        if not self.has_conflict and not self.is_stopping and (self.is_promoting or not self.is_paused):
            self.replayed = count = self._replayable(count)
            self.data.limits = self.data.wal[count - 1].limits
            self._note_consistency()
            if self.data.wal[count - 1].kind == "checkpoint" and self.chance.random() < 0.5:
                self.checkpoint()
            self._send()
        self.recover()

    def _start_receiver(self):
        if self._retry:
            self._retry.cancel()
        self.follow_newest_timeline()
        if self.is_postmaster_frozen:
            self.signal(0, self.recover)
        elif self.settings.endpoints:
            self.has_asked_for_wal = True
            self.receiver = Stream(self)

    def follow_newest_timeline(self):
        """Whether there was one that it can follow."""
        newest = self.data.history(self.data.newest_timeline(self.history.timeline))
        if (newest.end_of(self.history.timeline) or 0) < position_of(self.replayed):
            return False
        self.history = newest
        return True

    def note_receiver_gone(self, retry_after):
        self.receiver = None
        if retry_after is None:
            retry_after = 0.1 if self.settings.retries_quickly else 1
        self._retry = self.later(retry_after, self.recover)

    def promote(self):
        if self.is_standby and self.is_alive:
            self._load()
            self.is_promoting = True
            self.recover()

    def _leave_recovery(self):
        """It takes the first number with no history file, and removes standby.signal before that timeline exists."""
        data, parent = self.data, self.history
        if self.receiver:
            self.receiver.close_receiver()
        self.replayed = len(data.wal)
        number = data.newest_timeline(parent.timeline) + 1
        data.is_standby = False
        history = History(number, (*parent.forks, (parent.timeline, position_of(self.replayed))))
        self.after_io(self.chance.uniform(0.001, 0.005), self._write_history, history)
        self.world.happened("standby.signal removed", self.pod)

    def _write_history(self, history):
        self.data.histories[history.timeline] = history
        self.after_io(self.chance.uniform(0.002, 0.02), self._begin_timeline, history)

    def _begin_timeline(self, history):
        """The control file has the new timeline only as its recovery point, until the next checkpoint."""
        data = self.data
        self.history, self.is_standby, self.is_paused, self.sender_settings = history, False, False, self.settings
        self.flush(self.append("end of recovery"))
        data.min_recovery, data.min_recovery_timeline = len(data.wal), history.timeline
        self.world.invariants.on_new_timeline(self)
        if self.is_stopping:
            self._shut_down()
        else:
            self._open()

    # Stopping

    def begin_stop(self):
        """A fast shutdown. Commits that wait for replicas are never acknowledged."""
        if not self.is_alive or self.is_stopping:
            return
        # The agent sends SIGCONT along with it.
        self.is_stopping, self.is_postmaster_frozen = True, False
        self.world.trace.note(self.pod.host, "[postgres] begins to shut down")
        if self.receiver:
            self.later(0.001, self.receiver.close_receiver)
        if not (self._has_left_recovery and self.is_standby):
            is_slow = self.chance.random() < 0.05
            self.after_io(self.chance.uniform(0.5, 3) if is_slow else self.chance.uniform(0.01, 0.1), self._shut_down)
        self.world.happened("shutdown", self.pod)

    def _shut_down(self):
        if self.is_standby and self.replayed:
            self.checkpoint()
            self.data.state = ClusterState.SHUT_DOWN_IN_RECOVERY
        if self.is_standby or not (self.was_ready or self._has_left_recovery):
            self.end("has shut down")
            return
        # A WAL sender whose replica is behind and takes nothing keeps the last checkpoint from being written.
        self._is_shutdown_held = any(stream.is_blocked for stream in self.senders)
        if not self._is_shutdown_held:
            self.data.min_recovery = self.data.min_recovery_timeline = 0
            self.data.state, self._has_shut_down = ClusterState.SHUT_DOWN, True
            self.checkpoint()
            self.data.checkpoint.is_shutdown = True
            self.on_change()
            self.note_sender_progress()

    def note_sender_progress(self):
        """After the last checkpoint, each WAL sender stays until its replica has confirmed it."""
        self.release_commits()
        if self._is_shutdown_held and not any(stream.is_blocked for stream in self.senders):
            self._is_shutdown_held = False
            self.after_io(0.005, self._shut_down)
        if self._has_shut_down and all(stream.confirmed >= self.data.flushed for stream in self.senders):
            self.later(0.002, self.end, "has shut down")
