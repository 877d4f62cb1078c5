"""The one task that runs steps: observe, plan, take one step, and observe again."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from agent.member import rejoining, server_steps
from agent.member.state import Member
from agent.postgres.control_file import ClusterState
from agent.postgres.timelines import History
from agent.rules.divergence import clashes, fork_passed, history_of
from agent.rules.plan import Data, Facts, Rule, Server, Step, plan
from agent.system import clock
from agent.system.waiting import Backoff, explain, wait_for_event
from agent.wire.errors import OperationalError
from agent.wire.peer import Report
from agent.wire.status import Phase, Role

log = logging.getLogger(__name__)
_TICK_SECONDS = 30
_RETRY_SECONDS = 5
_HURRY_SECONDS = 2
_CLEAN = (ClusterState.SHUT_DOWN, ClusterState.SHUT_DOWN_IN_RECOVERY)
_STARTS = (Step.START_PRIMARY, Step.START_STANDBY)
_REPLACE_DATA = (Step.FOUND, Step.CLONE, Step.SET_ASIDE, Step.FINISH_MOVING)


class Loop:
    def __init__(
        self,
        member: Member,
        join: rejoining.Join,
        may_start_primary: Callable[[], Awaitable[bool]],
        *,
        until_bootstrapped: bool,
    ) -> None:
        self._may_start_primary = may_start_primary
        self._member = member
        self._join = join
        self._until_bootstrapped = until_bootstrapped
        self._woken = asyncio.Event()
        self._watchdog = member.host.watchdog
        self._watchdog.exited.listen(member.changed.notify)
        self._step: Step | None = None
        self._task: asyncio.Task[None] | None = None
        self._copying_from: object = None
        self._backoff = Backoff(0.25, 30)
        self._retry: tuple[object, float] = (None, 0)
        self._rendered: object = None
        self._hurried_for: object = None
        member.changed.listen(self._on_change)
        member.deadline_moved.listen(self._keep_guard)

    async def run(self) -> None:
        """Returns once the agent is stopping and the server is gone."""
        member = self._member
        try:
            while True:
                self._woken.clear()
                began, facts = clock.now(), self._facts()
                has_data = facts.data not in (Data.EMPTY, Data.MOVING)
                if facts.server is Server.DOWN and member.is_stopping:
                    return
                if self._until_bootstrapped and has_data and member.guidance.may_start:
                    return
                rule = plan(member.intent, facts)
                if rule.step is Step.REST or self._must_wait_before(rule.step):
                    await self._rest(facts, rule.step, began)
                else:
                    await self._take(rule, facts)
        finally:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])
            await member.postmaster.kill(gently=True)
            await self._watchdog.close()

    def _on_change(self) -> None:
        """Stopping writes cannot wait for the loop's turn, or for a step to end."""
        member = self._member
        self._woken.set()
        leads = member.intent.wants_writes and member.has_consent and not member.is_stopping
        if member.started_as is Role.PRIMARY and not leads:
            member.postmaster.begin_stop()
        if self._task and not self._task.cancelling() and not self._is_still_wanted(leads):
            self._task.cancel()
        self._keep_guard()

    def _keep_guard(self) -> None:
        try:
            self._guard()
        except OperationalError as error:
            log.error("stopping writes, since nothing would if the agent hung: %s", error)
            self._member.postmaster.begin_stop()

    def _is_still_wanted(self, leads: bool) -> bool:
        member = self._member
        if self._step in (Step.FOUND, Step.PROMOTE, Step.START_PRIMARY):
            return leads
        if self._step is Step.FIND_WAL_END:
            return not member.is_stopping
        if self._step is Step.CLONE or (self._step is Step.REWIND and not member.intent.is_rewinding):
            primary = member.guidance.primary
            has_moved = primary is not None and (primary.name, primary.timeline) != self._copying_from
            return not (member.is_stopping or member.intent.is_fenced or has_moved)
        # A rewind that is cut short ruins the data, so it runs for as long as it is allowed to.
        return self._step is Step.STOP or clock.now() < member.stop_deadline

    def _guard(self) -> None:
        member = self._member
        could_write = member.started_as is Role.PRIMARY or self._step in (Step.START_PRIMARY, Step.PROMOTE)
        self._watchdog.set(member.watchdog_deadline if could_write and member.settings.uses_lease else None)

    def _facts(self) -> Facts:
        member = self._member
        control = member.observer.control
        # PostgreSQL removes standby.signal before it makes the new timeline. Killed between, it would open on the old.
        is_short_of_its_timeline = control is not None and control.timeline < member.intent.led_timeline
        return Facts(
            data=self._data(),
            server=self._server(),
            owes_promotion=is_short_of_its_timeline or member.data.is_standby(),
            was_stopped_cleanly=control is not None and control.state in _CLEAN,
            may_start=member.guidance.may_start and not (member.is_terminating and member.intent.role is Role.REPLICA),
            may_write=member.has_consent,
            has_live_primary=member.guidance.primary is not None,
            is_stopping=member.is_stopping,
            wants_restart=member.wants_restart,
            is_wal_end_due=member.observer.is_wal_end_due,
        )

    def _server(self) -> Server:
        member = self._member
        if not member.postmaster.process:
            return Server.DOWN
        if member.started_as is Role.PRIMARY and member.postmaster.is_alive and not member.intent.wants_writes:
            return Server.PRIMARY
        if not member.postmaster.is_alive or member.postmaster.is_stopping:
            return Server.DYING
        if member.started_as is Role.PRIMARY:
            return Server.PRIMARY
        return Server.STANDBY if member.postmaster.is_ready else Server.RECOVERING

    def _data(self) -> Data:
        member = self._member
        intent, primary, place = member.intent, member.primary_report, member.observer.position
        if not member.postmaster.process:
            if member.data.is_moving():
                return Data.MOVING
            if member.data.is_empty() and not intent.is_rewinding:
                return Data.EMPTY
        if intent.is_rewinding:
            return Data.BEYOND_REPAIR
        if intent.role is Role.REPLICA and member.has_reset_wal:
            member.beyond_repair = "pg_resetwal has discarded its WAL"
            return Data.BEYOND_REPAIR
        if intent.role is not Role.REPLICA or not primary or not place or member.guidance.is_detached:
            member.beyond_repair = None
            return Data.OURS
        is_past_fork = fork_passed(place.history, place.replayed, primary) is not None
        if intent.has_stray_wal:
            member.beyond_repair = "it took writes apart from the cluster"
        elif clashes(place.history, intent.lineage, primary):
            member.beyond_repair = f"two promotions made different timelines of one number ({place.history.timeline})"
        elif is_past_fork and self._server() is Server.RECOVERING and member.postmaster.has_asked_for_wal:
            member.beyond_repair = "it needs WAL of an abandoned timeline to become consistent"
        elif self._may_hold_lost_changes(place.history, primary):
            member.beyond_repair = "it has lost WAL, and its files may hold changes that the primary never had"
        return Data.BEYOND_REPAIR if member.beyond_repair else Data.DIVERGED if is_past_fork else Data.OURS

    def _may_hold_lost_changes(self, own: History, primary: Report) -> bool:
        """Its files may be ahead of what is left of its WAL, and pg_rewind undoes only what the WAL shows."""
        lost, end, control = self._member.lost_wal, self._member.observer.wal_end, self._member.observer.control
        if not lost or lost[0] != own.timeline:
            return False
        fork = own.divergence_point(history_of(primary))
        has_lost_checkpoint = end is not None and control is not None and end.position <= control.checkpoint
        return has_lost_checkpoint or (fork is not None and fork < lost[1])

    def _attempt(self, step: Step) -> object:
        """A step that failed is tried again at once when its circumstances change."""
        member = self._member
        return step, member.intent, member.guidance.primary, member.live.config, member.wants_restart

    def _must_wait_before(self, step: Step) -> bool:
        attempt, moment = self._retry
        return clock.now() < moment and attempt == self._attempt(step)

    async def _rest(self, facts: Facts, step: Step, began: float) -> None:
        member = self._member
        if facts.server is Server.DOWN and step is Step.REST and not member.intent.handover:
            member.activity = member.failure = None
        if facts.server is not Server.DOWN:
            self._follow()
        moments = (member.guidance.writes_until, member.hurry_until, self._retry[1])
        await wait_for_event(self._woken, self._seconds_until(*moments, since=began))

    def _seconds_until(self, *moments: float, since: float | None = None) -> float:
        """Until the first of them that had not come yet at `since`, or the next tick."""
        now = clock.now()
        return max(0, min([now + _TICK_SECONDS, *(moment for moment in moments if moment > (since or now))]) - now)

    def _follow(self) -> None:
        """Keeps the running server's configuration in line with the guidance."""
        member = self._member
        guidance = member.guidance
        if (guidance.upstream, guidance.primary) != self._hurried_for:
            self._hurried_for = guidance.upstream, guidance.primary
            if guidance.primary and not member.observer.is_streaming:
                member.hurry_until = clock.now() + _HURRY_SECONDS
        try:
            if (parameters := member.role_parameters()) != self._rendered:
                member.configure()
                self._rendered = parameters
        except OSError as error:
            log.error("cannot write PostgreSQL's configuration: %s", error)

    async def _take(self, rule: Rule, facts: Facts) -> None:
        member, step = self._member, rule.step
        primary = member.guidance.primary
        self._copying_from = primary and (primary.name, primary.timeline)
        self._step, self._rendered, began = step, None, clock.now()
        log.debug("%s, since %s", step.name.lower(), rule.why)
        if step is not Step.FIND_WAL_END and (step not in _STARTS or not member.crashes_in_a_row):
            member.failure = None
        task = self._task = asyncio.create_task(self._work(rule, facts))
        while not (await asyncio.wait([task], timeout=self._seconds_until(member.guidance.writes_until)))[0]:
            self._on_change()
        self._task = self._step = member.progress = None
        if step in _REPLACE_DATA:
            member.observer.forget_data()
        if task.cancelled():
            member.activity = None
        elif error := task.exception():
            member.failure, member.activity = explain(error, log), None
            if self._until_bootstrapped and step is Step.FOUND:
                raise OperationalError(member.failure)
            log.error("%s", member.failure)
            member.note_failed_start()
            # A clone that fails late must not keep the primary copying without pause.
            longest = math.inf if step is Step.FOUND else max(_RETRY_SECONDS, clock.now() - began)
            pause = min(self._backoff.next_delay(), longest)
            if step is Step.FOUND and member.settings.restore_from:
                # Nor may a restore that fails late read its archive without pause, and hide why it failed.
                pause = max(pause, 2 * (clock.now() - began))
            self._retry = self._attempt(step), clock.now() + pause
        elif step is Step.STOP:
            self._pace_restart()
        elif step is not Step.FIND_WAL_END:
            self._backoff.reset()
        member.changed.notify()

    def _pace_restart(self) -> None:
        member = self._member
        if member.failure and member.crashes_in_a_row > 1:
            delay = min(0.25 * 2 ** min(member.crashes_in_a_row - 2, 10), 3 if member.is_disk_full else 30)
            following = plan(member.intent, replace(self._facts(), is_wal_end_due=False))
            self._retry = self._attempt(following.step), clock.now() + delay

    async def _work(self, rule: Rule, facts: Facts) -> None:
        if rule.step not in (Step.STOP, Step.FIND_WAL_END):
            await self._member.record_intent()
        # Armed first, and checked again: the loop's decision may be older than it thinks.
        self._guard()
        if plan(self._member.intent, self._facts()) is rule:
            await self._coroutine(rule, facts)

    def _coroutine(self, rule: Rule, facts: Facts) -> Coroutine[Any, Any, None]:
        member = self._member
        if rule.step is Step.STOP:
            if member.postmaster.is_alive or member.postmaster.is_stopping:
                member.announce(self._phase_of_stop(facts), f"stopping PostgreSQL, since {rule.why}")
            is_for_rewind = facts.data is Data.DIVERGED and facts.server is Server.STANDBY and not facts.is_stopping
            return server_steps.stop(member, is_for_rewind=is_for_rewind)
        if rule.step is Step.FINISH_MOVING:
            return member.host.provisioner.finish_moving()
        if rule.step in (Step.CLONE, Step.REWIND):
            return (rejoining.clone if rule.step is Step.CLONE else rejoining.rewind)(member, self._join)
        if rule.step is Step.START_PRIMARY:
            return server_steps.start_primary(member, self._may_start_primary)
        return {
            Step.FIND_WAL_END: server_steps.find_wal_end,
            Step.SET_ASIDE: rejoining.set_aside,
            Step.FOUND: rejoining.found,
            Step.START_STANDBY: server_steps.start_standby,
            Step.PROMOTE: server_steps.promote,
        }[rule.step](member)

    def _phase_of_stop(self, facts: Facts) -> Phase:
        member = self._member
        if member.is_stopping:
            return Phase.STOPPING
        if member.intent.is_fenced:
            return Phase.FENCED
        if facts.data in (Data.DIVERGED, Data.BEYOND_REPAIR):
            return Phase.REWINDING
        if member.started_as is Role.PRIMARY and not (member.intent.wants_writes and facts.may_write):
            return Phase.DEMOTING
        return Phase.RESTARTING
