"""Who may use the files that this package creates: their owner, and a group only if the owner has said so."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OWNER_ONLY = 0o600


class Rights(NamedTuple):
    """A file's mode, owner and group. -1 leaves that as the system has made it."""

    mode: int = OWNER_ONLY
    user: int = -1
    group: int = -1

    @classmethod
    def of_database(cls, path: Path) -> "Rights":
        """Returns the rights of a SQLite file, which all of its side files take."""
        with suppress(OSError):
            found = path.stat()
            return cls(found.st_mode & 0o666 | OWNER_ONLY, found.st_uid, found.st_gid)
        return cls()

    @classmethod
    def shared_by(cls, path: Path) -> "Rights":
        """Returns the owner's rights, and those of the group of this file or folder if they look deliberate.

        A umask gives the group no more than it gives everybody, and sets no setgid bit.
        """
        with suppress(OSError):
            mode = (found := path.stat()).st_mode
            if mode & stat.S_ISGID or mode >> 3 & ~mode & 0o6:
                return cls(mode & 0o060 | OWNER_ONLY, found.st_uid, found.st_gid)
            # What root writes in a user's folder, or over a user's file, must stay readable to that user.
            return cls(user=found.st_uid)
        return cls()

    def mode_for(self, found: os.stat_result) -> int:
        if not stat.S_ISDIR(found.st_mode):
            return self.mode
        return self.mode | (self.mode & 0o444) >> 2 | found.st_mode & stat.S_ISGID

    def give(self, path: Path | str, folder: int | None = None) -> None:
        """Changes what this user may change, and follows no link. `folder` is what `path` is relative to.

        It goes by name, since closing a SQLite file that it had opened would drop this process's locks.
        """
        if os.name != "posix":
            return
        # Some file systems have no modes, and only its owner may change a file's.
        with suppress(OSError, NotImplementedError):
            found = os.lstat(path, dir_fd=folder)
            if not (stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_nlink == 1)):
                return
            mode, user = self.mode_for(found), self.user if os.geteuid() == 0 else -1
            try:
                if user not in (-1, found.st_uid) or self.group not in (-1, found.st_gid):
                    os.chown(path, user, self.group, dir_fd=folder, follow_symlinks=False)
            except OSError:
                # The group's rights are not for some other group.
                mode &= ~0o070 | (mode & 0o007) << 3
            if mode != stat.S_IMODE(found.st_mode):
                os.chmod(path, mode, dir_fd=folder, follow_symlinks=False)


def create_database(path: Path) -> None:
    """Creates an empty file for its owner alone, unless there is one. SQLite's would be open to all.

    It is linked into place already closed, so that no other thread's lock on it is dropped. If this fails,
    SQLite meets the same fault, and explains it.
    """
    with suppress(OSError):
        if not (real := Path(os.path.realpath(path))).exists():
            descriptor, draft = tempfile.mkstemp(".part", ".orchestrator-", real.parent)
            os.close(descriptor)
            try:
                os.link(draft, real)
            finally:
                Path(draft).unlink()


def align_side_files(database: Path) -> None:
    """Gives a SQLite file's rights to what is beside it, so that a `chmod` or `chgrp` of it is enough.

    SQLite gives its own side files the mode as it creates them, but not the group.
    """
    rights, real = Rights.of_database(database), os.path.realpath(database)
    for suffix in ("-wal", "-shm"):
        rights.give(real + suffix)
    for kind in ("archive", "artifacts"):
        with suppress(OSError):
            _align_folder(Path(f"{database}-{kind}"), rights)


def _align_folder(root: Path, rights: Rights) -> None:
    """The folder itself comes last, so one that is right needs no look inside."""
    if os.name != "posix" or not stat.S_ISDIR((found := root.lstat()).st_mode):
        return
    # One that has been closed to everybody else stays so.
    rights = rights._replace(mode=rights.mode & (0o770 | found.st_mode))
    is_right = (stat.S_IMODE(found.st_mode), found.st_gid) == (rights.mode_for(found), rights.group)
    if not is_right and os.geteuid() in (0, found.st_uid):
        for _, folders, files, descriptor in os.fwalk(root, topdown=False):
            for name in (*files, *folders):
                rights.give(name, descriptor)
        rights.give(root)
