"""A MkDocs hook that makes one site of `docs/` and the files of the repository that it links to.

Pages are written with links that work in a checkout, and those may lead out of `docs/`. Here the README
becomes the home page, and any other such file gets a page under `repository/`. So the site is whole without
a network, or a place where the repository is hosted.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
# The path in a Markdown link, without its anchor. A URL has a colon, and so does not match.
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
FETCHED = re.compile(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)"')
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"


def on_config(config: MkDocsConfig) -> None:
    """Add each page that the navigation leaves out to the end of its folder's section."""
    for title in ("Guides", "Reference"):
        (section,) = [entry[title] for entry in config.nav if isinstance(entry, dict) and title in entry]
        pages = [address_of(page) for page in sorted(DOCS.glob(f"{title.lower()}/*.md"))]
        section += [page for page in pages if page not in section]


def address_of(path: Path) -> str:
    """Where the site has this file or folder of the repository."""
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    address = f"repository/{path.relative_to(ROOT).as_posix()}"
    return address if path.suffix == ".md" else f"{address}.md"


def markdown_of(path: Path) -> tuple[str, list[Path]]:
    """The page for a file or folder, with its links turned into the site's; and what those links lead to."""
    name = path.relative_to(ROOT)
    if path.is_dir():
        entries = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "_")))
        text = f"{NOT_SEARCHED}# {name}/\n\n" + "".join(f"- [{each}]({path / each})\n" for each in entries)
    elif path.suffix == ".md":
        text = path.read_text()
    else:
        # Four backticks, since the source may have three of its own.
        return f"{NOT_SEARCHED}# {name}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n", []

    targets = []

    def relink(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not target.exists():  # MkDocs reports it, with the page that it is on.
            return link[0]
        targets.append(target)
        return posixpath.relpath(address_of(target), posixpath.dirname(address_of(path)) or ".")

    return LINK.sub(relink, text), targets


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [README, *(DOCS / page.src_uri for page in files.documentation_pages())]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text, targets = markdown_of(path)
        if path.is_relative_to(DOCS):
            files.src_uris[address_of(path)].content_string = text
        else:
            files.append(
                File.generated(config, address_of(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV)
            )
        outside = {target for target in targets if not target.is_relative_to(DOCS)} - seen
        seen |= outside
        waiting += outside
    return files


def on_post_page(html: str, page: Page, **_: object) -> None:
    for url in FETCHED.findall(html):
        logging.getLogger("mkdocs.hooks").warning(f"{page.file.src_uri} loads {url}. Put that file in docs/.")
