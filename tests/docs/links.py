"""Relative links, and the anchors that GitHub gives to headings."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from tests.docs.pages import Page


def broken(path):
    inline = [child for token in Page(path).tokens for child in token.children or ()]
    targets = [
        token.attrGet("href") or token.attrGet("src") for token in inline if token.type in ("link_open", "image")
    ]
    return [target for target in targets if not _resolves(path, urlsplit(target))]


def _resolves(path, link):
    if link.scheme:
        return True
    file = path.parent / unquote(link.path) if link.path else path
    return file.exists() and (not link.fragment or file.suffix != ".md" or unquote(link.fragment) in _anchors(file))


@cache
def _anchors(path):
    titles = [title for opening, title in pairwise(Page(path).tokens) if opening.type == "heading_open"]
    texts = ("".join(child.content for child in title.children) for title in titles)
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}
