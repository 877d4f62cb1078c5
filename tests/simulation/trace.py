"""What happened, in order: the agents' logs, and what the world did. Lines are formatted only when they are read."""

import hashlib
import logging
import traceback
from contextlib import contextmanager

_LOGGERS = ("agent", "postgres")


class Violation(AssertionError):
    def __init__(self, invariant, words):
        super().__init__(f"{invariant}: {words}")
        self.invariant = invariant


class Trace(logging.Handler):
    def __init__(self, scheduler, on_traceback):
        super().__init__()
        self._scheduler = scheduler
        self._on_traceback = on_traceback
        self._entries = []
        self._length = None
        self._outline = []

    def note(self, who, words, *args):
        self._entries.append((self._scheduler.now, who, words, args))

    def note_role_event(self, who, words):
        """Who became writable, or how an operation ended: what a change that keeps behaviour leaves alone."""
        self.note(who, "== %s", words)
        self._outline.append(f"{who} {words}")

    def handle(self, record):
        who = self._scheduler.current.name if self._scheduler.current else "-"
        self._entries.append((self._scheduler.now, who, record.msg, record.args))
        if record.exc_info:
            self._on_traceback(who, "".join(traceback.format_exception(record.exc_info[1])))

    @contextmanager
    def capturing_logs(self):
        loggers = [logging.getLogger(name) for name in _LOGGERS]
        before = [(logger.level, logger.propagate) for logger in loggers]
        for logger in loggers:
            logger.addHandler(self)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        try:
            yield
        finally:
            for logger, (level, propagate) in zip(loggers, before, strict=True):
                logger.removeHandler(self)
                logger.setLevel(level)
                logger.propagate = propagate

    def seal(self):
        """Leaves out whatever is noted from here on."""
        self._length = len(self._entries)

    def text(self):
        return "\n".join(
            f"{moment:8.3f} {who:<7} {words % args if args else words}"
            for moment, who, words, args in self._entries[: self._length]
        )

    def digests(self):
        """Of the whole trace, and of its role events alone."""
        return tuple(hashlib.sha256(text.encode()).hexdigest()[:12] for text in (self.text(), "\n".join(self._outline)))
