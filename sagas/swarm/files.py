"""The folder in which the swarm keeps its notes and reports."""

from pathlib import Path

FOLDER = Path("swarm-files")


def write(name: str, text: str) -> Path:
    path = FOLDER / f"{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def discard(name: str) -> None:
    (FOLDER / f"{name}.md").unlink(missing_ok=True)
