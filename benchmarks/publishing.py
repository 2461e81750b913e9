"""Writes figures into the docs: plots as SVG files, and text between its markers on a page."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"

# Text stays text, and ids are stable, so that a redrawn file differs only where its figures do.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plots", "font.size": 9})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})


def save(name: str, figure: Figure) -> None:
    figure.savefig(DOCS / "assets" / f"{name}.svg", metadata={"Date": None, "Creator": None})


def fill(page: str, name: str, text: str) -> None:
    path, marked = DOCS / page, re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    filled, count = marked.subn(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", path.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{path} must have the marker <!-- {name} --> once.")
    path.write_text(filled, encoding="utf-8")
