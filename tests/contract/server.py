"""One machine as the stories use it. Only the abstract methods reach past the agent's own interfaces."""

import asyncio
import dataclasses
from abc import ABC, abstractmethod

from agent.postgres.config import UserConfig
from agent.postgres.postmaster import ShutdownTimeouts
from agent.rules.replication import ReplicationSettings, WalSource, slot_name
from agent.wire.join import JoinReply
from tests.contract.waiting import PATIENCE, until

DELAYED = UserConfig({"recovery_min_apply_delay": "1h"})


def ignore(*_):
    pass


class Server(ABC):
    def __init__(self, name, host):
        self.name = name
        self.host = host
        self.data, self.postmaster, self.database = host.data, host.postmaster, host.database
        self.replication = ReplicationSettings(application_name=name, retries_quickly=True)
        self.user_config = UserConfig()
        self._commits = []

    @abstractmethod
    def endpoint_of(self, other):
        """Where this machine finds the other's PostgreSQL."""

    @abstractmethod
    def cut_from(self, other):
        """Nothing passes between the two servers, and neither is told."""

    @abstractmethod
    def reconnect_to(self, other): ...

    @abstractmethod
    async def commit(self, row):
        """Inserts a number as a client would. Whether that was acknowledged."""

    @abstractmethod
    async def rows(self):
        """The set of numbers that a client sees."""

    @abstractmethod
    async def pause_replay(self): ...

    @abstractmethod
    async def block_replay_with_query(self, primary):
        """A reader here conflicts with WAL that the primary writes next."""

    @abstractmethod
    async def fill_segment(self):
        """Writes on into the next WAL segment. Only slots keep the earlier ones past a checkpoint."""

    @abstractmethod
    def kill_postmaster(self):
        """As the kernel does when memory runs out."""

    @abstractmethod
    def freeze(self, is_frozen):
        """Every process of the server."""

    @property
    def control(self):
        return self.data.read_control()

    @property
    def history(self):
        return self.data.history(max(self.control.timeline, self.data.newest_history_file()))

    async def bootstrap(self):
        await self.host.provisioner.stage_new_cluster({}, ignore)
        assert self.data.is_empty()
        await self.host.provisioner.move_in()

    def configure(self, **changes):
        self.replication = dataclasses.replace(self.replication, **changes)
        if self.host.config.write(self.user_config, self.replication, {}) and self.postmaster.is_alive:
            self.postmaster.reload()

    async def require(self, count, *names):
        """Makes commits wait for that many of the named standbys."""
        before = await self.sample()
        self.configure(synchronous_replicas=count, sync_standbys=names)
        await self.until(lambda now: now.synchronous_standby_names != before.synchronous_standby_names, "it reloads")
        # The checkpointer tells the backends whether to wait, and reads new settings before it takes a request.
        await self.database.checkpoint(PATIENCE)

    def follow(self, source):
        self.configure(endpoints=(self.endpoint_of(source),))

    async def detach(self):
        """Returns a sample from the end of its own WAL."""
        self.configure(endpoints=())

        async def is_at_end():
            state = await self.database.replay_state(0)
            return state.is_detached and state.is_idle

        await until(is_at_end, f"{self.name} is detached and idle")
        return await self.sample()

    async def launch(self):
        await self.postmaster.prepare_launch()
        self.configure()
        self.postmaster.launch({})

    async def start(self):
        await self.launch()
        await until(lambda: self.postmaster.is_ready or not self.postmaster.is_alive, f"{self.name} starts")
        assert self.postmaster.is_ready, self.postmaster.describe_exit_cause()
        return self

    async def start_standby(self, source=None):
        await self.data.prepare_standby(self.control)
        self.configure(endpoints=(self.endpoint_of(source),) if source else ())
        return await self.start()

    async def stop(self, on_clean=ignore, for_replicas=PATIENCE):
        await self.postmaster.stop(ShutdownTimeouts(lambda: PATIENCE, for_replicas=for_replicas), on_clean)
        self._forget()

    async def kill(self):
        await self.postmaster.kill()
        self._forget()

    def _forget(self):
        self.postmaster.forget()
        self.database.close()

    async def promote(self, timeline=None):
        """Returns its first sample as a primary."""
        if timeline:
            await self.data.prepare_promotion(self.history, timeline)
        await self.postmaster.request_promotion()
        return await self.until(lambda sample: sample.is_primary, "it is promoted")

    async def sample(self):
        return await until(self.database.sample, f"{self.name} answers")

    async def until(self, condition, what):
        """Returns the first sample for which the condition holds."""

        async def matching_sample():
            sample = await self.database.sample()
            return condition(sample) and sample

        return await until(matching_sample, f"{self.name}: {what}")

    async def catch_up_with(self, source):
        """Returns once both ends show the stream, and all that the source has flushed is replayed."""
        end = (await source.sample()).replayed
        await source.until(lambda sample: sender(sample, self).get("state") == "streaming", f"{self.name} streams")
        return await self.until(lambda sample: sample.is_streaming and sample.replayed >= end, "it catches up")

    async def write(self, *rows):
        """Returns the position up to which they are flushed."""
        for row in rows:
            assert await asyncio.wait_for(self.commit(row), PATIENCE)
        return (await self.sample()).replayed

    async def begin_waiting_commit(self, row):
        """Returns the task of a commit that is flushed here, and waits for standbys."""
        commit = asyncio.create_task(self.commit(row))
        self._commits.append(commit)

        async def waits():
            assert not commit.done(), "the commit did not wait"
            return (await self.database.activity()).waits_for_replicas

        await until(waits, "the commit waits")
        return commit

    async def wal_end(self):
        return await self.data.find_wal_end(self.control)

    def digest(self, position):
        return self.data.wal_digest(self.history, position, self.control.segment_size)

    async def header(self, position):
        return await self.data.record_header(self.history, position, self.control.segment_size)

    async def join(self, primary):
        """Prepares the primary as its agent would for a clone or a rewind. Returns what the provisioner is given."""
        await primary.database.checkpoint(PATIENCE)
        await primary.database.write_wal_record()
        if not (await primary.sample()).slots:
            await primary.database.create_slot(slot_name(self.name))
        history, endpoint = primary.history, self.endpoint_of(primary)
        reply = JoinReply(
            name=primary.name,
            address=endpoint,
            pg_address=endpoint,
            session="",
            is_primary=True,
            system_id=primary.control.system_id,
            timeline=history.timeline,
            forks=history.forks,
            links=await primary.data.prepare_to_be_copied(),
            always_has_closing_rule=False,
        )
        return WalSource(primary.name, endpoint, (endpoint,), history.timeline, "", False), reply

    async def close(self):
        await self.host.watchdog.close()
        await self.kill()
        for commit in self._commits:
            commit.cancel()
        await asyncio.gather(*self._commits, return_exceptions=True)


def sender(sample, standby):
    """The standby's row of pg_stat_replication, or an empty one."""
    return next((row for row in sample.senders if row["applicationName"] == standby.replication.application_name), {})


class Machines(ABC):
    """The machines of one story."""

    @abstractmethod
    async def add(self, name, *, has_data=True):
        """A `Server` that is stopped. Its data is a copy of one new cluster, the same for all."""

    async def primary(self, name="a"):
        return await (await self.add(name)).start()

    async def standby(self, name, source):
        standby = await (await self.add(name)).start_standby(source)
        await standby.catch_up_with(source)
        return standby

    async def pair(self):
        primary = await self.primary()
        return primary, await self.standby("b", primary)
