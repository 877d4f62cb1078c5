"""The fake `Database`: what SQL would say of a fake server, and do to it."""

import math

from agent.member.interfaces import LoadedSettings, ReplayState, ServerActivity
from agent.postgres.config import synchronous_standby_names
from agent.postgres.sample import SAMPLE_TIMEOUT_SECONDS, Sample
from agent.postgres.session import SqlError, SqlTimeout
from agent.postgres.timelines import segment_name
from agent.wire.lsn import format_lsn
from tests.simulation.scheduler import settle
from tests.simulation.volume import RECORD_SIZE, SEGMENT_SIZE, count_at, position_of

_QUERY_SECONDS = 5


class FakeDatabase:
    def __init__(self, process):
        self._process = process

    def _query(self, work, *args, timeout=_QUERY_SECONDS, seconds=0.001, writes=False):
        """The answer is true of the moment at which the server ran the query, however late the agent reads it."""
        process = self._process
        future, scheduler = process.loop.create_future(), process.world.scheduler
        deadline, server = scheduler.now + timeout, process.pod.server

        def run():
            if not server or not server.is_ready:
                settle(future, error=SqlError("PostgreSQL takes no connection"))
            elif server.is_halted or (writes and process.volume.is_stalled):
                if scheduler.now < deadline:
                    scheduler.after(min(0.7, deadline - scheduler.now), run)
                else:
                    settle(future, error=SqlTimeout(f"PostgreSQL did not answer within {timeout:g}s"))
            elif writes and process.volume.is_read_only:
                server.end("cannot write to its volume")
                settle(future, error=SqlError("the server closed the connection unexpectedly"))
            else:
                try:
                    settle(future, work(server, *args))
                except SqlError as error:
                    settle(future, error=error)

        scheduler.after(seconds * (0.5 + process.pod.sql_chance.random()), run)
        return future

    async def sample(self):
        return await self._query(self._sample, self._process.loop.time(), timeout=SAMPLE_TIMEOUT_SECONDS)

    def _sample(self, server, taken_at):
        data, settings, receiver = server.data, server.settings, server.receiver
        is_streaming = bool(receiver and receiver.is_streaming)
        if server.is_standby:
            position = position_of(max(server.received, server.received_in_vain, server.replayed))
            replayed = position_of(server.replayed)
            timeline, wal_file = receiver.timeline if is_streaming else 0, ""
        else:
            position, replayed, timeline = position_of(len(data.wal)), position_of(data.flushed), server.timeline
            wal_file = segment_name(timeline, (position - 1) // SEGMENT_SIZE, SEGMENT_SIZE)
        now, number = server.world.scheduler.now, settings.synchronous_replicas
        return Sample(
            taken_at=taken_at,
            is_primary=not server.is_standby,
            position=position,
            replayed=replayed,
            wal_file=wal_file,
            timeline=timeline,
            is_paused=server.is_paused,
            is_streaming=is_streaming,
            sender_position=position_of(receiver.sent) if is_streaming else 0,
            seconds_since_message=now - (receiver.stalled_since or now) if is_streaming else math.inf,
            senders=[_sender(stream) for stream in server.senders],
            slots=[_slot(server, name, first) for name, first in data.slots.items()],
            configured_at=f"{server.pid}.{server.loads}",
            synchronous_standby_names=synchronous_standby_names(number, settings.sync_standbys) if number else "",
            has_apply_delay=server.has_apply_delay,
            is_delaying=server.is_delaying,
        )

    async def replay_state(self, ignored_receiver):
        def look(server):
            has_receiver = server.receiver and server.receiver.pid != ignored_receiver
            return ReplayState(server.is_idle, not server.settings.endpoints and not has_receiver)

        return await self._query(look, timeout=SAMPLE_TIMEOUT_SECONDS)

    async def activity(self):
        def look(server):
            processes = {stream.pid: "walsender" for stream in server.senders}
            waits_for_disk = not server.is_standby and server.data.flushed < len(server.data.wal)
            return ServerActivity(processes, waits_for_disk, bool(server.unconfirmed), _replay_wait_event(server))

        return await self._query(look, timeout=SAMPLE_TIMEOUT_SECONDS)

    async def loaded_settings(self):
        return await self._query(
            lambda server: LoadedSettings(server.limits, server.pending_restart), timeout=SAMPLE_TIMEOUT_SECONDS
        )

    async def ping(self, timeout):
        await self._query(lambda _: None, timeout=timeout)

    async def size_bytes(self):
        return await self._query(lambda server: len(server.data.wal) * RECORD_SIZE)

    async def checkpoint(self, timeout, *, switch_wal=False):
        await self._query(lambda server: server.checkpoint(), timeout=timeout, seconds=0.05, writes=True)

    async def fill_wal_segment(self, size):
        await self.write_wal_record()

    async def write_wal_record(self):
        def write(server):
            if server.is_standby:
                raise SqlError("cannot assign a transaction ID during recovery", "25006")
            server.after_io(0.05, server.flush, server.append("transaction"))

        await self._query(write)

    async def resume_replay(self):
        def resume(server):
            if not server.is_standby:
                raise SqlError("recovery is not in progress", "55000")
            server.is_paused = False
            server.recover()

        await self._query(resume, timeout=SAMPLE_TIMEOUT_SECONDS)

    async def end_sessions_that_block_replay(self):
        def end(server):
            if _replay_wait_event(server) != "RecoveryConflictSnapshot":
                return 0
            server.has_conflict = False
            server.recover()
            return 1

        return await self._query(end, timeout=SAMPLE_TIMEOUT_SECONDS)

    async def create_slot(self, name):
        def create(server):
            if name in server.data.slots:
                raise SqlError(f'replication slot "{name}" already exists', "42710")
            server.data.slots[name] = server.data.checkpoint.index

        await self._query(create, writes=True)

    async def drop_slot(self, name):
        def drop(server):
            _check_slot_is_free(server, name)
            del server.data.slots[name]

        await self._query(drop, writes=True)

    async def advance_slot(self, name, position):
        def advance(server):
            _check_slot_is_free(server, name)
            first = server.data.slots[name]
            goal = min(count_at(position), server.replayed if server.is_standby else server.data.flushed)
            if first is None or goal < first:
                raise SqlError(f'cannot advance replication slot "{name}" to {format_lsn(position)}', "55000")
            server.data.slots[name] = goal

        await self._query(advance)

    async def roles_version(self):
        return await self._query(lambda _: 1)

    async def ensure_roles(self):
        return await self._query(lambda _: "postgres")

    async def set_superuser_password(self, password):
        await self._query(lambda _: None)

    def close(self):
        pass


def _replay_wait_event(server):
    if not server.is_standby:
        return None
    if server.is_paused:
        return "RecoveryPause"
    if server.is_delaying:
        return "RecoveryApplyDelay"
    if server.replayed < len(server.data.wal):
        return "RecoveryConflictSnapshot" if server.has_conflict else None
    return "RecoveryWalStream" if server.receiver else "RecoveryRetrieveRetryInterval"


def _is_active(server, slot):
    return any(stream.settings.slot == slot for stream in server.senders)


def _check_slot_is_free(server, name):
    if name not in server.data.slots:
        raise SqlError(f'replication slot "{name}" does not exist', "42704")
    if _is_active(server, name):
        raise SqlError(f'replication slot "{name}" is active', "55006")


def _lsn(count):
    return format_lsn(position_of(count)) if count else ""


def _sender(stream):
    confirmed, is_listed = _lsn(stream.confirmed), stream.is_listed
    return {
        "pid": stream.pid,
        "applicationName": stream.settings.application_name,
        "state": "streaming" if stream.has_caught_up else "catchup",
        "receivedLsn": _lsn(stream.sent),
        "writeLsn": confirmed,
        "flushLsn": confirmed,
        "replayLsn": _lsn(min(stream.confirmed, stream.standby.replayed)),
        "writeLag": "00:00:00",
        "flushLag": "00:00:00",
        "replayLag": "00:00:00",
        "syncState": "async" if not is_listed else "quorum" if stream.has_caught_up else "potential",
        "syncPriority": "1" if is_listed else "0",
    }


def _slot(server, name, first):
    return {
        "slotName": name,
        "plugin": "",
        "slotType": "physical",
        "datoid": "",
        "database": "",
        "xmin": "",
        "catalogXmin": "",
        "restartLsn": "" if first is None else format_lsn(position_of(first)),
        "walStatus": "lost" if first is None else "reserved",
        "safeWalSize": None,
        "active": _is_active(server, name),
    }
