"""Which member a pooler sends its clients to."""

from collections.abc import Sequence

from agent.wire.pooler import MemberView


def choose_primary(answering: Sequence[MemberView], current: MemberView | None) -> MemberView | None:
    """`current` is the last view of the member that the pooler has been using, which may be silent by now.

    A primary that was replaced may not know it yet, so the later timeline wins, and the pooler never goes back to an
    earlier one. Among equals it stays where it is.
    """
    serving = [view for view in answering if view.is_serving]
    if current:
        same_data = [view for view in serving if view.system_id == current.system_id]
        serving = [view for view in same_data or serving if not _is_superseded(view, current)]
    return max(serving, key=lambda view: (view.timeline, is_same_run(view, current), view.name), default=None)


def _is_superseded(view: MemberView, current: MemberView) -> bool:
    return view.system_id == current.system_id and view.timeline < current.timeline and view.name != current.name


def is_same_run(view: MemberView, other: MemberView | None) -> bool:
    """Whether connections that were made to `other` can still lead to the PostgreSQL of `view`."""
    return other is not None and (view.name, view.session) == (other.name, other.session)
