"""Fail if a built site has a link, anchor or image that is broken, a third-party resource, or an equation left as TeX.

python -m tools.check_site _docs
"""

import re
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

_LOADING_ATTRIBUTES = ("src", "srcset", "poster", "data")
_METADATA_RELATIONS = ("canonical", "next", "prev")  # a <link> with one of these is not fetched
_REMOTE_CSS_URL = re.compile(r"""(?:url\(|@import)\s*["']?((?:https?:)?//[^"')\s]+)""")


class Page(HTMLParser):
    "The links, loaded resources, anchors and unrendered equations of one HTML file."

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: set[str] = set()
        self.resources: set[str] = set()
        self.anchors = {""}
        self.raw_equation_count = 0
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value for name, value in attrs if value}
        self.links |= {attributes[name] for name in ("href", "src") if name in attributes}
        self.resources |= {attributes[name] for name in _LOADING_ATTRIBUTES if name in attributes}
        if tag == "link" and attributes.get("rel") not in _METADATA_RELATIONS:
            self.resources.add(attributes.get("href", ""))
        self.anchors.add(attributes.get("id", ""))
        self.raw_equation_count += tag == "span" and "math" in attributes.get("class", "").split()


def find_faults(site: Path) -> Iterator[str]:
    "Yield a message for each fault of the HTML files under `site`."
    pages = {path.resolve(): Page(path) for path in sorted(site.rglob("*.html"))}
    if not pages:
        yield f"{site}: no pages"
    for path in sorted(site.rglob("*.css")):
        for url in _REMOTE_CSS_URL.findall(path.read_text(encoding="utf-8")):
            yield f"{path.relative_to(site)}: loads {url} from a third party"
    for path, page in pages.items():
        name = path.relative_to(site.resolve())
        for url in sorted(page.resources):
            if urlsplit(url).netloc:
                yield f"{name}: loads {url} from a third party"
        if page.raw_equation_count:
            yield f"{name}: {page.raw_equation_count} equation(s) that Pandoc could not turn into MathML"
        for link in (link for link in map(urlsplit, sorted(page.links)) if not link.scheme and not link.netloc):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or target.suffix == ".ipynb":
                yield f"{name}: no page or file at {link.geturl()}"
            elif target in pages and unquote(link.fragment) not in pages[target].anchors:
                yield f"{name}: no heading at {link.geturl()}"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]))) or None)
