"""The OS user that PostgreSQL runs as. PostgreSQL refuses root, so a root agent runs it as an unprivileged user."""

import os
import pwd
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NOBODY = 65534


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def for_data(cls, pgdata: Path) -> "Account":
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        with suppress(OSError):
            owner = (pgdata / "PG_VERSION").stat()
            if owner.st_uid != 0:
                return cls(owner.st_uid, owner.st_gid)
        with suppress(KeyError):
            entry = pwd.getpwnam("postgres")
            return cls(entry.pw_uid, entry.pw_gid)
        return cls(_NOBODY, _NOBODY)

    @property
    def is_other_user(self) -> bool:
        return self.uid != os.geteuid()

    @property
    def passwd_entry(self) -> pwd.struct_passwd | None:
        try:
            return pwd.getpwuid(self.uid)
        except KeyError:
            return None

    @property
    def groups(self) -> list[int]:
        entry = self.passwd_entry
        return os.getgrouplist(entry.pw_name, self.gid) if entry else [self.gid]

    def own(self, path: Path) -> None:
        if self.is_other_user:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def own_tree(self, root: Path) -> None:
        if self.is_other_user:
            for directory, directories, files in os.walk(root):
                for name in directories + files:
                    self.own(Path(directory, name))
            self.own(root.resolve())

    def make_directory(self, path: Path) -> None:
        for parent in reversed(path.parents):
            if not parent.exists():
                parent.mkdir(exist_ok=True)
                parent.chmod(0o755)
        path.mkdir(mode=0o700, exist_ok=True)
        self.own(path.resolve())

    def may(self, access: int, path: Path) -> bool:
        """`os.access` for this account. If it is not the agent's own user, only the mode bits are checked."""
        if not self.is_other_user:
            return os.access(path, access)
        try:
            found = path.stat()
        except OSError:
            return False
        shift = 6 if found.st_uid == self.uid else 3 if found.st_gid in self.groups else 0
        return found.st_mode >> shift & access == access

    def first_inaccessible_directory(self, path: Path) -> Path | None:
        """The directory on the way to `path` that this account may not enter, if any."""
        groups = self.groups
        for parent in reversed(path.resolve().parents) if self.is_other_user else ():
            if parent.exists():
                found = parent.stat()
                as_other = stat.S_IXGRP if found.st_gid in groups else stat.S_IXOTH
                if not found.st_mode & (stat.S_IXUSR if found.st_uid == self.uid else as_other):
                    return parent
        return None
