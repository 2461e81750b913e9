"""A small disk that only this process and its descendants can see, and that can be filled. Linux only."""

import ctypes
import errno
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from tests.servers.base import Missing

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_ALL_PRIVATE = 0x4000 | 0x40000
_DETACH = 2


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def enter_private_mounts():
    """Call this before any thread starts. It keeps the user's id, since PostgreSQL will not run as root."""
    if sys.platform != "linux":
        raise Missing("needs Linux, to mount a small disk")
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        _call("mount", None, b"/", None, ctypes.c_ulong(_ALL_PRIVATE), None)
    except OSError as error:
        raise Missing(f"needs Linux user namespaces, to mount a small disk ({error.strerror})") from None


class Disk:
    def __init__(self, path, size):
        self.path = path
        self._size = size
        self._filler = path / "filler"

    def __enter__(self):
        self.path.mkdir()
        options = f"size={self._size}".encode()
        _call("mount", b"none", bytes(self.path), b"tmpfs", ctypes.c_ulong(0), options)
        return self

    def __exit__(self, *_):
        _call("umount2", bytes(self.path), _DETACH)

    def fill(self):
        """Call it again to take the room that the database has given up since."""
        assert self.path.is_mount(), "only a disk of our own is ever filled"
        with self._filler.open("ab") as filler:
            while free := shutil.disk_usage(self.path).free:
                try:
                    # Half at a time, since a request that a rival has made too large takes nothing.
                    os.posix_fallocate(filler.fileno(), filler.seek(0, os.SEEK_END), max(free // 2, 4_096))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def free(self):
        with suppress(FileNotFoundError):
            self._filler.unlink()
