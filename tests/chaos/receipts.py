"""What the clients were told, in files outside the database. Nothing is buffered, so a kill loses none."""

import os
from contextlib import suppress

_TAIL_BYTES = 1_024


class Receipts:
    def __init__(self, folder, name):
        self._path = folder / f"{name}.receipts"

    def add(self, *lines):
        with self._path.open("ab", buffering=0) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def read(self):
        with suppress(FileNotFoundError):
            return self._path.read_text().split("\n")[:-1]
        return []

    def last(self):
        with suppress(FileNotFoundError, IndexError), self._path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read().split(b"\n")[-2].decode()
        return ""

    def position(self):
        """Of the last event that the follower has read."""
        return int(self.last().partition(" ")[0] or 0)

    def mend(self):
        """A kill can cut a write where it crosses a page. The next writer drops that part of a line."""
        with suppress(FileNotFoundError), self._path.open("r+b") as file:
            file.truncate(file.read().rfind(b"\n") + 1)

    def numbers(self, word):
        return [int(line.split()[1]) for line in self.read() if line.startswith(f"{word} ")]


def acknowledged(folder, word):
    """The numbers of the orders that any client was told are `started`, or `cancelled`."""
    names = [path.stem for path in folder.glob("client*.receipts")]
    return {number for name in names for number in Receipts(folder, name).numbers(word)}


def summary(event):
    return f"{event.position} {event.stream} {event.version} {event.type} {event.at.isoformat()}"
