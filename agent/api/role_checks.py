"""The checks for load balancers, with the meanings and the filters that Patroni gives them."""

from collections.abc import Iterable

from agent.api.routes import Route
from agent.settings.values import parse_size
from agent.wire.errors import Code, Refusal
from probes.kubelet import Serving, why_not_primary, why_not_replica

_WORDS = {"replication_state": ("streaming",), "mode": ("apply", "write")}
_PRIMARY_PASSES = ("read_only", "read_only_sync")


def why_check_fails(
    route: Route, query: Iterable[tuple[str, str]], serving: Serving, max_lag: int | None
) -> str | None:
    """Raises `Refusal` for a filter that is not understood, which must never pass for one that is met."""
    filters = list(query)
    lags = [lag for name, text in filters if (lag := _check_filter(route, name, text)) is not None]
    names = [name for name, _ in filters]
    if route.name == "standby_leader":
        return serving.trouble if serving.is_standby_leader else "this member leads no standby cluster"
    if route.name == "leader" and serving.is_standby_leader:
        return serving.trouble
    if route.name in ("primary", "leader"):
        # Patroni too passes over tags here, since there is only one primary to choose.
        return why_not_primary(serving)
    if any(name.startswith("tag_") for name in names):
        return "members have no tags, so none matches"
    if route.name == "health" or ((serving.is_primary or serving.is_standby_leader) and route.name in _PRIMARY_PASSES):
        return serving.trouble
    if reason := why_not_replica(serving, max_lag, min(lags, default=None)):
        return reason
    if "replication_state" in names and not serving.is_streaming:
        return "this replica is not streaming"
    if route.name in ("sync", "read_only_sync") and not serving.is_synchronous:
        return "this replica does not confirm commits"
    return "this replica confirms commits" if route.name == "async" and serving.is_synchronous else None


def _check_filter(route: Route, name: str, text: str) -> int | None:
    """Returns the bytes of a `lag`."""
    if name.startswith("tag_"):
        return None
    if name not in route.query:
        known = ", ".join(route.query) or "none"
        raise Refusal(Code.INVALID_REQUEST, f"{name!r:.60} is not a filter of {route.path}, which takes {known}")
    try:
        if name == "lag":
            return parse_size(text)
        if text not in _WORDS[name]:
            raise ValueError(f"expected {' or '.join(_WORDS[name])}")
    except ValueError as error:
        raise Refusal(Code.INVALID_REQUEST, f"?{name}= is {text!r:.60}: {error}") from None
    return None
