"""The rules of the data's own pg_hba.conf, and whether a closing rule for everyone follows them.

Access is never wider than a person made it. So the closing rule is there only for data that asks for it: data that
pgpod made says so in its pg_hba.conf, and data that the first release took over has a file that says so. Both travel
with clones, rewinds and backups.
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
# In the state directory: no release that always added the rule is the last to have used it.
_SETTLED = "access-format-1"
_TOKEN = re.compile(r'#.*|(?:"[^"]*+"?|[^\s",#])++')


@dataclass
class OwnRules:
    lines: list[str] = field(default_factory=list)
    """Each stands alone: includes are expanded, continued lines joined, and paths absolute."""
    loopback_lines: list[str] = field(default_factory=list)
    """Those that trusted a loopback address, without their method."""
    asks_for_closing_rule: bool = False
    unreadable: Path | None = None
    """The rules end where this file should have been, since it might have refused whom a later rule admits."""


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
    """Each entry's kind, which is `rule`, `loopback` or a directive to include, and its text."""
    entries = []
    for line in _lines(text):
        words = _words(line)
        if len(words) == 2 and words[0] in INCLUDES:
            entries.append((words[0], words[1].replace('"', "")))
        elif words:
            rule = _TOKEN.sub(lambda token: _standing_alone(token[0], file), line).strip()
            entries.append(
                ("loopback", rule.rpartition("trust")[0].strip()) if trusts_loopback(rule) else ("rule", rule)
            )
    return entries


def files_named_in_rules(text: str) -> list[tuple[str, str]]:
    """Each directive to include and its path, in pg_hba.conf, pg_ident.conf or a list. `@name` counts as one."""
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


def _standing_alone(token: str, file: Path) -> str:
    """`@name` is a file of names beside the one that mentions it."""
    if token[0] == "@" and len(token) > 1:
        return "@" + quote_name(str(file.parent / token[1:].replace('"', "")))
    return "" if token[0] == "#" else token


def after_init_scripts(text: str, shown_rule: str, *, keeps_rule: bool) -> tuple[str, list[str]]:
    """Init scripts see the closing rule as a line of pg_hba.conf, as they do in the official image.

    If they changed or removed that line, the file is theirs and gets no closing rule. Otherwise the line goes, unless
    it is to stay. Also returns the rules that trust and come after it, which that image would never reach.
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
    """For data that the first release ran, whose clients may depend on the rule. Blocks."""
    if not read_own_rules(data / "pg_hba.conf").asks_for_closing_rule and not (data / INHERITED_RULE).exists():
        try:
            write_atomically(data / INHERITED_RULE, _INHERITED_RULE_TEXT, layout.account)
        except OSError:
            # An empty file fits on a full volume.
            (data / INHERITED_RULE).touch(0o600)
            layout.account.own(data / INHERITED_RULE)


def settle_closing_rule(layout: Layout, *, has_run_this_data: bool) -> None:
    """Once for each state directory, before this release stores anything else there."""
    with suppress(OSError):
        if not (layout.state / _SETTLED).exists():
            if has_run_this_data:
                inherit_closing_rule(layout, layout.pgdata)
            (layout.state / _SETTLED).touch(0o600)
            sync_path(layout.state)
