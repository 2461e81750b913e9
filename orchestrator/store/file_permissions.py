"""This module sets the permissions of the files that the orchestrator creates.

Only its owner may use a file, unless the owner has deliberately shared the database or the folder.
"""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OWNER_ONLY = 0o600


class FilePermissions(NamedTuple):
    """These are the mode, owner and group to give to a file. An id of -1 means no change."""

    mode: int = OWNER_ONLY
    user: int = -1
    group: int = -1

    @classmethod
    def of_database(cls, path: Path) -> "FilePermissions":
        """Returns a SQLite file's permissions, to be copied to its WAL, archive files and result files."""
        with suppress(OSError):
            found = path.stat()
            return cls(found.st_mode & 0o666 | OWNER_ONLY, found.st_uid, found.st_gid)
        return cls()

    @classmethod
    def shared_by(cls, path: Path) -> "FilePermissions":
        """Returns permissions for a new file: the owner's, plus the group's if `path` is shared on purpose.

        `path` counts as shared on purpose if its group has more rights than other users, or its setgid bit is
        set. A usual umask causes neither.
        """
        with suppress(OSError):
            mode = (found := path.stat()).st_mode
            if mode & stat.S_ISGID or mode >> 3 & ~mode & 0o6:
                return cls(mode & 0o060 | OWNER_ONLY, found.st_uid, found.st_gid)
            # What root writes in a user's folder, or over a user's file, must stay readable to that user.
            return cls(user=found.st_uid)
        return cls()

    def mode_for(self, found: os.stat_result) -> int:
        """Returns the permission bits for a file or a folder. Whoever may read a folder may also enter it."""
        if not stat.S_ISDIR(found.st_mode):
            return self.mode
        return self.mode | (self.mode & 0o444) >> 2 | found.st_mode & stat.S_ISGID

    def apply(self, path: Path | str, folder: int | None = None) -> None:
        """Sets these permissions on a path, as far as this user may, and follows no link.

        `folder` is the descriptor of the folder that `path` is relative to. The file is never opened, since
        closing a SQLite file would drop this process's locks on it.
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
                # The file stays in another group, which must get no more access than everybody has.
                mode &= ~0o070 | (mode & 0o007) << 3
            if mode != stat.S_IMODE(found.st_mode):
                os.chmod(path, mode, dir_fd=folder, follow_symlinks=False)


def create_database(path: Path) -> None:
    """Creates a missing SQLite file that only its owner can use. SQLite itself would let everybody read it.

    Closing a file drops all of this process's locks on it. So the file is created and closed under a
    temporary name, and then linked into place. Errors are ignored, since SQLite then meets the same fault and
    explains it.
    """
    with suppress(OSError):
        if not (real := Path(os.path.realpath(path))).exists():
            descriptor, temporary = tempfile.mkstemp(".part", ".orchestrator-", real.parent)
            os.close(descriptor)
            try:
                os.link(temporary, real)
            finally:
                Path(temporary).unlink()


def align_side_files(database: Path) -> None:
    """Copies a SQLite file's permissions to its WAL, archive and result files, so one `chmod` is enough.

    When SQLite creates its `-wal` and `-shm` files, it copies the database file's mode, but not its group.
    """
    permissions, real = FilePermissions.of_database(database), os.path.realpath(database)
    for suffix in ("-wal", "-shm"):
        permissions.apply(real + suffix)
    for kind in ("archive", "artifacts"):
        with suppress(OSError):
            _align_folder(Path(f"{database}-{kind}"), permissions)


def _align_folder(root: Path, permissions: FilePermissions) -> None:
    """Sets the permissions of a folder and of all that it contains.

    The folder itself is changed last. So if its own permissions are already correct, an earlier call has
    finished, and its contents are skipped.
    """
    if os.name != "posix" or not stat.S_ISDIR((found := root.lstat()).st_mode):
        return
    # A folder that has been closed to other users stays closed.
    permissions = permissions._replace(mode=permissions.mode & (0o770 | found.st_mode))
    is_right = (stat.S_IMODE(found.st_mode), found.st_gid) == (permissions.mode_for(found), permissions.group)
    if not is_right and os.geteuid() in (0, found.st_uid):
        for _, folders, files, descriptor in os.fwalk(root, topdown=False):
            for name in (*files, *folders):
                permissions.apply(name, descriptor)
        permissions.apply(root)
