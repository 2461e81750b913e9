"""Notes what tools have done in a file of the test's folder, which worker processes share with the test."""

from pathlib import Path

FILE = "effects"


def note(*words):
    with Path(FILE).open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def effects():
    return Path(FILE).read_text().splitlines() if Path(FILE).exists() else []
