"""Finds the files that PGPOD_QUERIES names, and follows their changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.metrics.query_file import Query, parse_query
from agent.settings.model import Settings
from agent.settings.small_files import read_limited
from agent.settings.yaml_file import ExpandedSize, parse_yaml
from agent.wire.errors import ConfigError

_DEEPEST_CONFIG_MAP = 3


@dataclass
class LoadedQueries:
    queries: dict[str, Query] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """Each entry that is not a query, and why."""


def check_queries(settings: Settings) -> list[str]:
    """Raises `ConfigError` for a file that cannot be read at all; returns what is wrong with single entries."""
    files = QueryFiles(settings.queries)
    loaded = files.load()
    if files.errors:
        raise ConfigError(f"PGPOD_QUERIES: {files.errors[0]}")
    return [f"custom query {key}: {why}" for key, why in loaded.refused.items()]


class QueryFiles:
    """Reloads a file when its content changes, since a ConfigMap is updated by swapping a link.

    A file that becomes invalid keeps its last good queries.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._known: dict[Path, tuple[bytes, LoadedQueries]] = {}
        self.errors: list[str] = []

    def load(self) -> LoadedQueries:
        """Of two entries with one key the later wins, as in CloudNativePG."""
        self.errors = []
        known = {}
        for path in self._files():
            last = self._known.get(path, (b"", LoadedQueries()))
            try:
                content = read_limited(path)
                known[path] = last if content == last[0] else (content, _parse_file(content, path))
            except ConfigError as error:
                self.errors.append(str(error))
                known[path] = last
        self._known = known
        merged = LoadedQueries()
        for _, loaded in known.values():
            merged.queries |= loaded.queries
            merged.refused |= loaded.refused
        return merged

    def _files(self) -> Iterator[Path]:
        for path in self._paths:
            try:
                yield from sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
            except OSError:
                yield path


def _parse_file(content: bytes, path: Path) -> LoadedQueries:
    loaded = LoadedQueries()
    expanded = ExpandedSize()
    for key, entry in _entries(parse_yaml(content, str(path), expanded), str(path), expanded):
        try:
            loaded.queries[key] = parse_query(key, entry)
        except ValueError as error:
            loaded.refused[key] = f"{error} (in {path})"
    return loaded


def _entries(document: Any, origin: str, expanded: ExpandedSize) -> Iterator[tuple[str, Any]]:
    if document is None:
        return
    if not isinstance(document, dict):
        raise ConfigError(f"{origin} is not a mapping; write each query as 'name: {{query: …, metrics: […]}}'")
    if document.get("kind") == "ConfigMap" and isinstance(document.get("data"), dict):
        for key, text in document["data"].items():
            inner = f"{origin}, data.{key}"
            if origin.count(", data.") > _DEEPEST_CONFIG_MAP:
                raise ConfigError(f"{origin[:200]} holds ConfigMaps within ConfigMaps; keep only the outer one")
            yield from _entries(parse_yaml(str(text or "").encode(errors="replace"), inner, expanded), inner, expanded)
    else:
        yield from document.items()
