"""For MkDocs. Pages link to files elsewhere in the checkout, so the site gets a page for each of those."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
# The path of a link, unless it is a URL or only an anchor.
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files, config):
    waiting = [(DOCS / file.src_uri, file) for file in files.documentation_pages()]
    while waiting:
        path, file = waiting.pop()
        for link in LINK.findall(file.content_string):
            target = (path.parent / link).resolve()
            # A link to nothing gets no page, so MkDocs reports it.
            if target.is_file() and _uri(target) not in files.src_uris:
                files.append(page := File.generated(config, _uri(target), content=_content(target)))
                if target.suffix == ".md":
                    waiting.append((target, page))
        file.content_string = _for_the_site(file.content_string, path)
    return files


def _uri(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _content(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    name = path.relative_to(ROOT).as_posix()
    return f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n````{path.suffix[1:]}\n{text}````\n"


def _for_the_site(markdown, path):
    here = posixpath.dirname(_uri(path)) or "."
    markdown = LINK.sub(
        lambda link: posixpath.relpath(_uri((path.parent / link[0]).resolve()), here), markdown
    )
    # In a table's code, GitHub needs a bar escaped, and MkDocs would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown)
