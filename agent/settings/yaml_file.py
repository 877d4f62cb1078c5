"""Reads YAML as text, lists and mappings only.

YAML 1.1 would turn `0600` into 384 and `on` into true, and keep the last of two equal keys.
Rejected: PyYAML's composer, which builds a whole file before it can be counted, and lets no other thread run meanwhile.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from agent.settings.small_files import read_limited
from agent.wire.errors import ConfigError

_MOST_VALUES = 100_000
_MOST_CHARACTERS = 8 << 20
_LONGEST_KEY = 1024
_MOST_TAG_DIRECTIVES = 1000
_DEEPEST = 50
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = (None, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "map", "seq")))
# libyaml accepts tabs between words, as the YAML standard does, and never quotes the file's content in its errors.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass
class ExpandedSize:
    """How much a file has expanded to. An alias counts as what it stands for."""

    values: int = 0
    characters: int = 0


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_limited(path), str(path))


def parse_yaml(content: bytes, origin: str, expanded: ExpandedSize | None = None) -> Any:
    """Nested `str`, `list`, `dict` and `None`, from UTF-8 or UTF-16, with or without a BOM.

    Texts that are embedded in one file share a `expanded`, and so its limits.
    """
    # libyaml compares each %TAG directive with all earlier ones, which takes quadratic time.
    if content.translate(None, b"\0").replace(b"\t", b" ").count(b"%TAG ") > _MOST_TAG_DIRECTIVES:
        raise ConfigError(f"{origin} has too many %TAG directives; remove them")
    try:
        documents = _Builder(yaml.parse(content, _LOADER), origin, expanded or ExpandedSize()).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{origin}, line {line}: not YAML ({error.problem}); indent with spaces and quote odd values"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise ConfigError(f"{origin} is not UTF-8 text; save it as UTF-8, with no control characters") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ConfigError(f"{origin} holds several YAML documents; remove the --- between them")
    return documents[0] if documents else None


@dataclass(frozen=True)
class _Anchored:
    value: Any
    expanded: ExpandedSize
    height: int


class _Builder:
    """Counts as it reads, so that a file is refused as soon as it passes a limit."""

    def __init__(self, events: Iterator[Any], origin: str, expanded: ExpandedSize) -> None:
        self._events = events
        self._origin = origin
        self._expanded = expanded
        self._anchors: dict[str, _Anchored | None] = {}
        """None while the anchored value is still being read."""
        self._deepest = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _refusal(self, event: Any, words: str) -> ConfigError:
        return ConfigError(f"{self._origin}, line {event.start_mark.line + 1}: {words}")

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._expanded.values += values
        self._expanded.characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > _DEEPEST:
            raise self._refusal(event, "nested too deeply; check that it is the right file")
        if self._expanded.values > _MOST_VALUES or self._expanded.characters > _MOST_CHARACTERS:
            raise ConfigError(
                f"{self._origin} expands to over {_MOST_VALUES:,} values or 8 MiB; shorten it, or use fewer aliases"
            )

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._aliased(event, depth)
        # An unquoted password that begins with ! or & would read as no password.
        if event.tag not in _PLAIN_TAGS or (isinstance(event, yaml.ScalarEvent) and event.anchor and not event.value):
            raise self._refusal(event, "a value begins with ! or &; quote it")
        if not event.anchor:
            return self._content(event, depth)
        self._anchors[event.anchor] = None
        values, characters, deepest = self._expanded.values, self._expanded.characters, self._deepest
        self._deepest = depth
        value = self._content(event, depth)
        expanded = ExpandedSize(self._expanded.values - values, self._expanded.characters - characters)
        self._anchors[event.anchor] = _Anchored(value, expanded, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _aliased(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._refusal(event, "a value begins with * and names no anchor; quote it")
        if not (anchored := self._anchors[event.anchor]):
            raise self._refusal(event, "it nests without end; remove the alias that refers to itself")
        self._count(event, anchored.expanded.values, anchored.expanded.characters, depth + anchored.height)
        return anchored.value

    def _content(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value), depth)
            if "\0" in event.value:
                raise self._refusal(event, "a value holds a NUL character; remove it")
            return None if not event.style and event.value in _NULLS else event.value
        self._count(event, 1, 0, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, depth + 1) for item in self._until_end()]
        return self._mapping(depth + 1)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        parents: list[dict[str, Any]] = []
        own: dict[str, Any] = {}
        for event in self._until_end():
            key = self._value(event, depth)
            key = event.value if isinstance(event, yaml.ScalarEvent) else key
            if not isinstance(key, str):
                raise self._refusal(event, "a key must be plain text; quote it")
            if len(key) > _LONGEST_KEY:
                raise self._refusal(event, f"a key is over {_LONGEST_KEY} characters; check that it is the right file")
            if key in own:
                raise self._refusal(event, f"{key!r} is given twice; keep one")
            value = self._value(next(self._events), depth)
            merged = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in merged):
                parents += merged
            else:
                own[key] = value
        return {key: value for mapping in (*reversed(parents), own) for key, value in mapping.items()}
