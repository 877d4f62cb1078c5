"""Reads the data directory's own pg_hba.conf, and decides whether the closing rule is added to it.

The closing rule is a final `host all all all <method>`. It must not widen the access that a person configured, so it is
added only for data that asks for it. Data that pgpod initialized has a comment in its pg_hba.conf, and data that the
first release took over has a marker file. Clones, rewinds and backups carry both along.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from agent.postgres.conf_files import INCLUDES, FileReader
from agent.postgres.conf_text import quote_name, trusts_loopback
from agent.postgres.layout import Layout
from agent.system.files import sync_path, write_atomically

_ASKS_FOR_CLOSING_RULE = "# pgpod puts its own lines before these, and a closing rule after them."
NEW_HBA = f"{_ASKS_FOR_CLOSING_RULE}\nlocal all all trust\n"
INHERITED_RULE = "pgpod_closing_rule"
_INHERITED_RULE_TEXT = (
    b"# Format 1. While this file exists, pgpod ends pg_hba with a rule for every role, as the release that\n"
    b"# took this data over did. Delete it and run `pgpod reload` to do without that rule.\n"
)
# This file in the state directory shows that a release which adds the rule only on request has run here.
_MIGRATED_MARKER = "access-format-1"
_TOKEN = re.compile(r'#.*|(?:"[^"]*+"?|[^\s",#])++')


@dataclass
class OwnRules:
    lines: list[str] = field(default_factory=list)
    """The rules, with includes expanded, continued lines joined and paths made absolute."""
    loopback_lines: list[str] = field(default_factory=list)
    """The rules that had `trust` for a loopback address, without their method."""
    asks_for_closing_rule: bool = False
    unreadable: Path | None = None
    """A file that could not be read.

    All later rules are dropped, since it might have rejected someone whom they admit.
    """


def read_own_rules(file: Path) -> OwnRules:
    rules = OwnRules()
    _add_file(rules, FileReader(), file, 0)
    return rules


def _add_file(rules: OwnRules, reader: FileReader, file: Path, depth: int) -> None:
    if (text := reader.read(file, depth)) is None:
        rules.unreadable = file
        return
    rules.asks_for_closing_rule |= _ASKS_FOR_CLOSING_RULE in text
    for kind, content in _parse(text, file):
        if kind == "rule":
            rules.lines.append(content)
        elif kind == "loopback":
            rules.loopback_lines.append(content)
        elif (included := reader.included(kind, file.parent / content)) is None:
            rules.unreadable = file.parent / content
        else:
            for inner in included:
                if not rules.unreadable:
                    _add_file(rules, reader, inner, depth + 1)
        if rules.unreadable:
            return


@lru_cache(maxsize=8)
def _parse(text: str, file: Path) -> list[tuple[str, str]]:
    """Returns each entry's kind (`rule`, `loopback` or an include directive) and its text."""
    entries = []
    for line in _lines(text):
        words = _words(line)
        if len(words) == 2 and words[0] in INCLUDES:
            entries.append((words[0], words[1].replace('"', "")))
        elif words:
            rule = _TOKEN.sub(lambda token: _with_absolute_path(token[0], file), line).strip()
            entries.append(
                ("loopback", rule.rpartition("trust")[0].strip()) if trusts_loopback(rule) else ("rule", rule)
            )
    return entries


def files_named_in_rules(text: str) -> list[tuple[str, str]]:
    """Returns each include directive and its path in pg_hba.conf, pg_ident.conf or a name list.

    `@file` counts as one.
    """
    named = []
    for words in map(_words, _lines(text)):
        if len(words) == 2 and words[0] in INCLUDES:
            named.append((words[0], words[1].replace('"', "")))
        named += [("include", word[1:].replace('"', "")) for word in words if word[0] == "@" and len(word) > 1]
    return named


def _lines(text: str) -> list[str]:
    return re.sub("\r\n?", "\n", text).replace("\\\n", "").split("\n")


def _words(line: str) -> list[str]:
    return [word for word in _TOKEN.findall(line) if word[0] != "#"]


def _with_absolute_path(token: str, file: Path) -> str:
    """Makes the path in `@file` absolute, since it is relative to the file that mentions it. Drops comments."""
    if token[0] == "@" and len(token) > 1:
        return "@" + quote_name(str(file.parent / token[1:].replace('"', "")))
    return "" if token[0] == "#" else token


def after_init_scripts(text: str, shown_rule: str, *, keeps_rule: bool) -> tuple[str, list[str]]:
    """Init scripts see the closing rule as a line of pg_hba.conf, as they do in the official image.

    If the scripts changed or removed that line, the file gets no closing rule. Otherwise the line is removed, unless
    `keeps_rule` is set. Returns the new text, and the `trust` rules after that line, which the official image would
    never reach.
    """
    lines = text.split("\n")
    if shown_rule not in lines:
        return "\n".join(line for line in lines if line != _ASKS_FOR_CLOSING_RULE), []
    if keeps_rule:
        return text, []
    at = lines.index(shown_rule)
    later = ((line, _words(line)) for line in lines[at + 1 :])
    trusting = [line for line, words in later if words[:1] != ["local"] and "trust" in words[4:]]
    return "\n".join(lines[:at] + lines[at + 1 :]), trusting


def inherit_closing_rule(layout: Layout, data: Path) -> None:
    """Keeps the closing rule for data that the first release ran, whose clients may depend on it. Blocks."""
    if not read_own_rules(data / "pg_hba.conf").asks_for_closing_rule and not (data / INHERITED_RULE).exists():
        try:
            write_atomically(data / INHERITED_RULE, _INHERITED_RULE_TEXT, layout.account)
        except OSError:
            # An empty file fits on a full volume.
            (data / INHERITED_RULE).touch(0o600)
            layout.account.own(data / INHERITED_RULE)


def migrate_closing_rule(layout: Layout, *, has_run_this_data: bool) -> None:
    """Migrates a state directory of the first release, once. Call it before anything else is stored there."""
    with suppress(OSError):
        if not (layout.state / _MIGRATED_MARKER).exists():
            if has_run_this_data:
                inherit_closing_rule(layout, layout.pgdata)
            (layout.state / _MIGRATED_MARKER).touch(0o600)
            sync_path(layout.state)
