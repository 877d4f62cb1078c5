"""Ends whatever holds up a standby's replay: a pause, or queries that conflict with it.

A candidate must replay to its end to take over, and also to connect to a primary whose commits wait for it. Lowering
max_standby_streaming_delay is not enough, since replay reads no new settings while it waits for a query.
"""

import logging
import signal
from contextlib import suppress

from agent.member.state import Member
from agent.postgres.session import SqlError
from agent.system.processes import server_processes, signal_all

log = logging.getLogger(__name__)
_TERMINATE_RECEIVER_SECONDS = 0.3
_KILL_RECEIVER_SECONDS = 2.5
_END_CONFLICTING_SESSIONS = """
select pid, pg_terminate_backend(pid) from pg_stat_activity
where pg_is_in_recovery() and backend_type = 'client backend' and pid <> pg_backend_pid()
  and (xact_start is not null or backend_xmin is not null or state = 'disabled')
  and exists (
    select from pg_stat_activity where backend_type = 'startup'
      and (wait_event_type in ('Lock', 'BufferPin') or wait_event like 'RecoveryConflict%'))
"""


def end_wal_receiver(member: Member, seconds_detached: float) -> None:
    """Replay ends the receiver only when it next needs WAL, and a receiver that waits for its disk heeds nothing."""
    if seconds_detached < _TERMINATE_RECEIVER_SECONDS:
        return
    for pid, title in server_processes(member.layout.pgdata).items():
        if ": walreceiver" not in title or pid == member.observer.killed_receiver:
            continue
        if seconds_detached < _KILL_RECEIVER_SECONDS:
            signal_all([pid], signal.SIGTERM)
            signal_all([pid], signal.SIGCONT)
        else:
            log.warning("killing the WAL receiver, which does not end and keeps another member from taking over")
            signal_all([pid], signal.SIGKILL)
            member.observer.killed_receiver = pid


async def free_replay(member: Member) -> None:
    sample = member.observer.sample
    if not sample or sample.is_primary:
        return
    with suppress(SqlError):
        if sample.is_paused:
            log.warning("resuming replay, which was paused, since writes wait for it")
            await member.observer.query("select pg_wal_replay_resume()")
        if ended := await member.observer.query(_END_CONFLICTING_SESSIONS):
            signal_all((row["pid"] for row in ended), signal.SIGCONT)
            log.warning("ended %d sessions that held up replay, since writes wait for it", len(ended))
