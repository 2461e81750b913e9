"""This package is the operator's web console: its static files, and the data behind its larger pages.

`orchestrator.http.console_routes` serves both. The console acts through the public HTTP API.
"""

from functools import cache
from importlib.resources import files


@cache
def static_files() -> dict[str, str]:
    """Returns the text of each of the console's HTML, JavaScript, CSS and SVG files, by file name."""
    folder = files(__name__) / "static"
    return {each.name: each.read_text("utf-8") for each in folder.iterdir() if each.is_file()}
