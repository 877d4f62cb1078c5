"""Ends whatever holds up a standby's replay: a pause, or queries that conflict with it.

A candidate must replay to its end to take over, and also to connect to a primary whose commits wait for it. Lowering
max_standby_streaming_delay is not enough, since replay reads no new settings while it waits for a query.
"""

import logging
from contextlib import suppress

from agent.member.state import Member
from agent.postgres.session import SqlError

log = logging.getLogger(__name__)
_END_CONFLICTING_SESSIONS = """
select pg_terminate_backend(pid) from pg_stat_activity
where pg_is_in_recovery() and backend_type = 'client backend' and pid <> pg_backend_pid()
  and (xact_start is not null or backend_xmin is not null or state = 'disabled')
  and exists (
    select from pg_stat_activity where backend_type = 'startup'
      and (wait_event_type in ('Lock', 'BufferPin') or wait_event like 'RecoveryConflict%'))
"""


async def free_replay(member: Member) -> None:
    sample = member.sight.sample
    if not sample or sample.is_primary:
        return
    with suppress(SqlError):
        if sample.is_paused:
            log.warning("resuming replay, which was paused, since writes wait for it")
            await member.sight.query("select pg_wal_replay_resume()")
        if ended := await member.sight.query(_END_CONFLICTING_SESSIONS):
            log.warning("ended %d sessions that held up replay, since writes wait for it", len(ended))
