"""Blanks what looks like a password in a URL, a command or a pg_hba line, in linear time."""

import re

_WORD = re.compile(r"\S+")
# The look-behind keeps a long name from being tried again at each of its letters.
_NAME = re.compile(r"(?<![\w-])([\w-]+)([= ])")
_SECRET_NAME = re.compile(r"pass|secret|token|key", re.IGNORECASE)
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s'"&]+""")


def hide_credentials(text: str) -> str:
    text = _WORD.sub(lambda word: _hide_url_user(word[0]), text)
    pieces, copied_to = [], 0
    position = 0
    while match := _NAME.search(text, position):
        position = match.end()
        # A blank separates a name from its value only after an option, as in `--password x`.
        name = match[1] if match[2] == "=" else match[1].partition("--")[2]
        if _SECRET_NAME.search(name) and (value := _VALUE.match(text, position)):
            pieces += [text[copied_to:position], "***"]
            position = copied_to = value.end()
    return "".join(pieces) + text[copied_to:]


def _hide_url_user(word: str) -> str:
    scheme, _, rest = word.partition("://")
    return f"{scheme}://***@{rest.rpartition('@')[2]}" if "@" in rest else word
