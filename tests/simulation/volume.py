"""What lies on a member's disk: WAL, the data directory, and the agent's state files.

Every WAL record has the same size, so the fakes count in records and turn counts into positions only for the agent.
"""

import copy
import struct
from dataclasses import dataclass, field

from agent.postgres.control_file import SHARED_LIMITS, ClusterState, ControlFile
from agent.postgres.timelines import History

RECORD_SIZE = 64 << 10
SEGMENT_SIZE = 1 << 20
LIMITS = dict.fromkeys(SHARED_LIMITS, 100)
_FIRST_POSITION = 16 << 20


def position_of(count):
    """Where the first `count` records end, and the next starts."""
    return _FIRST_POSITION + count * RECORD_SIZE


def count_at(position):
    return (position - _FIRST_POSITION) // RECORD_SIZE


def segment_start(count):
    return count - count % (SEGMENT_SIZE // RECORD_SIZE)


@dataclass(eq=False, slots=True)
class Record:
    """Copies of WAL share these objects, so whoever has a record also has all that came before it."""

    serial: int
    index: int
    timeline: int
    kind: str
    previous: "Record | None" = field(repr=False)
    limits: dict = field(default_factory=lambda: LIMITS, repr=False)
    """Those of the primary that wrote it."""
    received_by: list = field(default_factory=list, repr=False)
    """The pods that have had a copy of it."""
    is_shutdown: bool = field(default=False, repr=False)

    @property
    def header(self):
        return struct.pack("=IIQ8x", RECORD_SIZE, self.serial, position_of(self.index - 1))


@dataclass(eq=False)
class Data:
    """A data directory."""

    system_id: str
    wal: list
    """All since initdb. What lies before `oldest` is only in the data files."""
    flushed: int
    oldest: int = 0
    state: ClusterState = ClusterState.SHUT_DOWN
    checkpoint: Record = None
    min_recovery: int = 0
    min_recovery_timeline: int = 0
    histories: dict = field(default_factory=dict)
    """The history files, by timeline."""
    slots: dict = field(default_factory=dict)
    """The first record that each keeps; None once it is lost."""
    is_standby: bool = False
    has_backup_label: bool = False
    limits: dict = field(default_factory=lambda: LIMITS)
    damage: str | None = None
    """Why the data files do not match the WAL. PostgreSQL would not notice."""

    @property
    def timeline(self):
        """As the control file has it."""
        return max(self.checkpoint.timeline, self.min_recovery_timeline)

    def control_file(self):
        checkpoint = position_of(self.checkpoint.index)
        return ControlFile(
            self.system_id,
            self.state,
            checkpoint,
            checkpoint,
            self.checkpoint.timeline,
            position_of(self.min_recovery) if self.min_recovery else 0,
            self.min_recovery_timeline,
            self.limits,
            SEGMENT_SIZE,
        )

    def history(self, timeline):
        return self.histories.get(timeline) or History(timeline)

    def newest_timeline(self, start):
        """PostgreSQL probes for history files one by one, and stops at the first gap."""
        while start + 1 in self.histories:
            start += 1
        return start

    def has(self, record):
        return record.index < len(self.wal) and self.wal[record.index] is record

    def end_on(self, history):
        """How many of its records lie on that history."""
        count = len(self.wal)
        while count and not is_on(history, self.wal[count - 1]):
            count -= 1
        return count

    def cut_wal(self, count):
        del self.wal[count:]
        self.flushed = min(self.flushed, count)

    def copy(self):
        twin = copy.copy(self)
        twin.wal, twin.histories, twin.slots = list(self.wal), dict(self.histories), dict(self.slots)
        return twin


def is_on(history, record):
    return record.timeline == history.timeline or position_of(record.index) < (history.end_of(record.timeline) or 0)


class Volume:
    def __init__(self, number):
        self.number = number
        """Its device and inode, which a copy does not share."""
        self.data = None
        self.staged = None
        self.move = None
        """"in" or "out", while a move of the data is unfinished."""
        self.set_aside = []
        self.saved_wal = []
        """The last record of each stretch of WAL that was saved before a rewind."""
        self.state_files = {}
        self.is_read_only = self.is_stalled = False
        self.seconds_per_change = 0
        """More, for each change that the agent makes to the data directory."""

    def read_json(self, name):
        stored = self.state_files.get(name)
        return stored.model_dump(mode="json") if stored else {}

    def snapshot(self, number):
        """As a power cut would leave it."""
        twin = Volume(number)
        twin.data, twin.staged = (data and data.copy() for data in (self.data, self.staged))
        twin.move, twin.state_files = self.move, dict(self.state_files)
        twin.set_aside, twin.saved_wal = list(self.set_aside), list(self.saved_wal)
        twin.lose_unflushed()
        return twin

    def lose_unflushed(self):
        if self.data:
            self.data.cut_wal(self.data.flushed)
