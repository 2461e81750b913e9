"""For MkDocs. Pages link to files elsewhere in the checkout, so the site gets a page for each of those."""

import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
FORMAT = ROOT / "events" / "README.md"
OUTWARD = re.compile(r"(?<=\]\()\.\./[^)#]+")


def on_files(files, config):
    linked = {
        (DOCS / link).resolve()
        for page in files.documentation_pages()
        for link in OUTWARD.findall(page.content_string)
    }
    for path in sorted(linked):
        files.append(File.generated(config, _page_of(path), content=_content_of(path)))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    # Both folders that have pages are one below the root, so their links resolve alike.
    markdown = OUTWARD.sub(lambda link: _page_of((DOCS / link[0]).resolve()), markdown)
    # In a table's code, GitHub needs a bar escaped, and MkDocs would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown)


def _page_of(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return "event-format.md" if path == FORMAT else f"source/{path.relative_to(ROOT).as_posix()}.md"


def _content_of(path):
    if path == FORMAT:
        return path.read_text(encoding="utf-8")
    lines = ["---", "search: {exclude: true}", "---", f"# {path.relative_to(ROOT).as_posix()}"]
    for file in sorted(path.glob("*.py")) if path.is_dir() else [path]:
        if path.is_dir():
            lines.append(f"## `{file.name}`")
        lines += [f"````{file.suffix[1:]}", file.read_text(encoding="utf-8"), "````"]
    return "\n".join(lines)
