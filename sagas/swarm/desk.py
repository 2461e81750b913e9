"""What the swarm's steps work with: the model, and a folder for drafts and reports."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator import Context

from .model import Model


@dataclass(frozen=True)
class Desk:
    model: Model
    folder: Path

    def write(self, name: str, text: str) -> Path:
        path = self.folder / f"{name}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def discard(self, name: str) -> None:
        (self.folder / f"{name}.md").unlink(missing_ok=True)


Job = Context[str, Desk]
