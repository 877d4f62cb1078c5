"""The fake `DataDirectory` and `Provisioner`: reading, making, copying and rewinding data."""

import asyncio

from agent.postgres.control_file import ClusterState
from agent.postgres.timelines import History
from agent.postgres.wal_files import WalEnd
from agent.rules.replication import slot_name
from agent.wire.errors import OperationalError
from agent.wire.status import Phase
from tests.simulation.volume import SEGMENT_SIZE, Data, count_at, is_on, position_of, segment_start

_CONNECT_SECONDS = 5
_GIVE_UP_SECONDS = 15


class FakeDataDirectory:
    path = "/pgdata"
    can_find_wal_end = True

    def __init__(self, process):
        self._process, self._volume = process, process.volume

    def read_control(self):
        return self._volume.data and self._volume.data.control_file()

    def is_empty(self):
        return not self._volume.data

    def is_standby(self):
        return bool(self._volume.data and self._volume.data.is_standby)

    def has_backup_label(self):
        return bool(self._volume.data and self._volume.data.has_backup_label)

    def is_moving(self):
        return self._volume.move is not None

    def is_prepared(self):
        return False

    def is_full(self, segment_size, *, has_data, is_replica):
        return False

    def history(self, timeline):
        return self._volume.data.history(timeline) if self._volume.data else History(timeline)

    def newest_history_file(self):
        return max(self._volume.data.histories, default=0) if self._volume.data else 0

    def timeline_at(self, control, position):
        wal = self._volume.data.wal
        return max(control.timeline, wal[min(count_at(position - 1), len(wal) - 1)].timeline)

    def oldest_wal(self, segment_size):
        return position_of(self._volume.data.oldest) if self._volume.data else 0

    def has_wal_beyond(self, position, segment_size):
        data = self._volume.data
        return bool(data) and (position_of(len(data.wal)) - 1) // SEGMENT_SIZE > position // SEGMENT_SIZE

    def _record_at(self, history, position):
        data, index = self._volume.data, count_at(position)
        is_there = data and data.oldest <= index < len(data.wal) and is_on(history, data.wal[index])
        return data.wal[index] if is_there else None

    def wal_digest(self, history, position, segment_size):
        record = self._record_at(history, position - 1)
        return f"{record.serial}-{position}" if record and position % SEGMENT_SIZE else None

    async def record_header(self, history, position, segment_size):
        record = await self._process.on_disk(lambda: self._record_at(history, position))
        return record.header if record else b""

    async def is_record_incomplete(self, history, record, received, segment_size):
        return await self._process.on_disk(lambda: count_at(received) <= count_at(record))

    async def ends_in_shutdown(self, history, end, segment_size):
        record = await self._process.on_disk(lambda: self._record_at(history, end - 1))
        return bool(record and record.is_shutdown)

    async def find_wal_end(self, control):
        await asyncio.sleep(self._process.pod.disk_chance.uniform(0.005, 0.08))
        data = self._volume.data
        history = data.history(_entered_timeline(data, control) if data.is_standby else control.timeline)
        count = data.end_on(history)
        if count <= count_at(control.redo):
            return WalEnd(history, control.redo)
        return WalEnd(history, position_of(count), position_of(count - 1), data.wal[count - 1].header)

    async def missing_tablespace(self):
        return await self._process.on_disk(lambda: None)

    async def prepare_standby(self, control):
        def prepare():
            data = self._volume.data
            entered = _entered_timeline(data, control)
            data.is_standby = True
            data.histories = {number: history for number, history in data.histories.items() if number <= entered}

        await self._process.on_disk(prepare, writes=True)

    async def prepare_promotion(self, own, timeline):
        def fill_gaps():
            ancestors = [number for number, _ in own.forks]
            for number in range(2, timeline):
                forks = own.forks[: ancestors.index(number)] if number in ancestors else ()
                self._volume.data.histories.setdefault(number, History(number, forks))

        await self._process.on_disk(fill_gaps, writes=True)

    async def prepare_to_be_copied(self):
        return await self._process.on_disk(dict)

    async def keep_reserve(self, segment_size):
        pass

    def release_reserve(self):
        pass


class FakeProvisioner:
    def __init__(self, process):
        self._process, self._pod, self._volume = process, process.pod, process.volume
        self._world = process.world

    async def _write(self, change):
        self._world.invariants.on_data_change(self._pod)
        return await self._process.on_disk(change, writes=True)

    async def _work(self, least, most):
        await asyncio.sleep(self._pod.disk_chance.uniform(least, most))

    async def stage_new_cluster(self, parameters, announce):
        await self.clear_staging()
        announce(Phase.INITIALIZING, "running initdb", None)
        self._world.happened("initdb", self._pod)
        await self._work(0.2, 1)
        first = self._world.new_record(0, 1, "checkpoint", None)
        await self._stage(Data(str(7000 + first.serial), [first], flushed=1, checkpoint=first))

    async def _stage(self, data):
        await self._write(lambda: setattr(self._volume, "staged", data))

    async def clear_staging(self):
        await self._stage(None)

    async def _connect(self, source):
        network = self._world.network
        for endpoint in source.endpoints:
            pod = network.resolve(endpoint)
            if not network.reaches_postgres(self._pod, pod) or (pod.server and pod.server.hangs_new_connections):
                await asyncio.sleep(_CONNECT_SECONDS)
            elif pod.server and pod.server.is_ready:
                return pod.server
        raise OperationalError(f"could not connect to {source.endpoints[0]}")

    async def _copy_from(self, server, least, most):
        await self._work(least, most)
        for _ in range(_GIVE_UP_SECONDS):
            if self._world.network.reaches_postgres(self._pod, server.pod) and not server.is_halted:
                if server.is_ready:
                    return
                break
            await asyncio.sleep(1)
        raise OperationalError(f"the connection to {server.pod.host} was lost")

    async def stage_clone(self, source, reply, on_progress):
        server = await self._connect(source)
        slot = source.external_slot if source.is_external else slot_name(self._pod.name)
        if slot and slot not in server.data.slots:
            raise OperationalError("pg_basebackup: the replication slot does not exist")
        if server.data.system_id != reply.system_id:
            raise OperationalError(f"{source.endpoints[0]} is not the PostgreSQL of {source.address}")
        server.checkpoint()
        start = server.data.checkpoint
        self._world.happened("clone", self._pod)
        await self._copy_from(server, 0.1, 0.8)
        data = _copy_of(server, self._pod)
        data.checkpoint, data.oldest = start, segment_start(start.index)
        timelines = {record.timeline for record in data.wal[start.index :]}
        data.histories = {number: data.histories[number] for number in timelines if number > 1}
        await self._stage(data)

    async def move_in(self):
        await self._write(lambda: setattr(self._volume, "move", "in"))
        await self.finish_moving()

    async def finish_moving(self):
        def finish():
            volume = self._volume
            if volume.move == "out":
                volume.set_aside.append(volume.data)
                volume.data = None
            elif volume.move == "in":
                self._world.invariants.on_move_in(self._pod)
                volume.data, volume.staged = volume.staged, None
            volume.move = None

        await self._write(finish)

    async def save_diverged_wal(self, own, fork, segment_size):
        await self._write(lambda: self._volume.saved_wal.append(self._volume.data.wal[-1]))
        return f"set-aside/wal-{own.timeline}-{fork:X}"

    async def rewind(self, source, reply, restore_command, on_progress, record_rewinding):
        data, server = self._volume.data, await self._connect(source)
        if (source.is_external or source.is_in_standby) and server.data.checkpoint.timeline < reply.timeline:
            raise OperationalError(f"the rewind waits for {source.address} to have a checkpoint on its timeline")
        await self._write(lambda: None)
        await record_rewinding(True)
        self._world.happened("rewind", self._pod)
        await self._work(0.01, 0.05)
        if data.system_id != server.data.system_id or not server.is_ready:
            await record_rewinding(False)
            raise OperationalError(f"pg_rewind could not read from {source.address}")
        if data.state not in (ClusterState.SHUT_DOWN, ClusterState.SHUT_DOWN_IN_RECOVERY):
            await record_rewinding(False)
            return "target server must be shut down cleanly"
        # It goes by the history files alone, and finds nothing to do where both have one timeline number.
        # Before PostgreSQL 16 it takes the source's number from the source's last checkpoint.
        theirs = server.data.checkpoint.timeline
        fork = data.history(data.timeline).divergence_point(server.data.history(theirs))
        end = max(data.checkpoint.index + 1, data.min_recovery)
        if data.timeline != theirs and fork and end > count_at(fork):
            if cause := _why_not_rewound(data, count_at(fork)):
                await record_rewinding(False)
                return cause
            await self._overwrite(data, server, count_at(fork))
        await self._write(lambda: setattr(self._volume.data, "is_standby", True))
        return None

    async def _overwrite(self, data, server, shared):
        self._world.invariants.on_rewind(self._pod)
        damage = data.damage
        if not server.data.has(data.wal[shared - 1]):
            damage = "pg_rewind went back only to the fork, and the WAL differed before it"
        await self._write(lambda: setattr(data, "damage", "a rewind was cut short"))
        rewound = _copy_of(server, self._pod)
        await self._copy_from(server, 0.05, 0.5)
        # It is consistent only at the source's position at the end, and has to stream what was written meanwhile.
        rewound.state, rewound.damage = ClusterState.IN_ARCHIVE_RECOVERY, damage
        rewound.min_recovery, rewound.min_recovery_timeline = len(server.data.wal), server.timeline
        await self._write(lambda: setattr(self._volume, "data", rewound))

    async def why_no_room_to_set_aside(self, primary_bytes, segment_size, *, is_asked):
        return "set-aside/data is still there; move it" if self._volume.set_aside and not is_asked else None

    async def set_aside(self, *, is_asked, discards, is_half_rewound):
        if self._volume.data:
            await self._write(lambda: setattr(self._volume, "move", "out"))
            self._world.happened("set aside", self._pod)
            await self.finish_moving()
        if discards:
            self._world.invariants.on_discard(self._pod)
            await self._write(self._volume.set_aside.clear)


def _entered_timeline(data, control):
    needed = max(control.checkpoint + 1, control.min_recovery_point)
    last = data.wal[-1].timeline
    return last if (data.history(last).end_of(control.timeline) or 0) >= needed else control.timeline


def _copy_of(server, pod):
    data = server.data.copy()
    data.cut_wal(data.flushed)
    data.slots, data.is_standby, data.has_backup_label = {}, True, True
    for record in data.wal:
        record.received_by.append(pod)
    return data


def _why_not_rewound(data, shared):
    if len(data.wal) < max(shared, data.min_recovery):
        return "could not read WAL record"
    if not any(record.kind == "checkpoint" for record in data.wal[data.oldest : shared]):
        return "could not find previous WAL record"
    return None
