"""Finds the article in a web page, for `html: article`.

Paragraphs vote with their length, and count for little inside what a page's own markup calls a
sidebar, a comment or the like. The article is the innermost element that has most of the votes.
Such parts, and lists of links, are then taken out of it, and resiliparse lays out the text.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from resiliparse.extract.html2text import extract_plain_text
from selectolax.lexbor import LexborHTMLParser, LexborNode

_NO_TEXT = ["script", "style", "svg", "noscript", "template", "select", "iframe"]
_SIDE_TAGS = ("aside", "button", "figcaption", "footer", "label", "nav", "textarea")
_SIDE_NAMES = re.compile(
    "advert|author|banner|breadcrumb|byline|caption|comment|consent|cookie|copyright|credit"
    "|disclaim|footer|menu|modal|navig|newsletter|pagina|popular|popup|promo|recommend|related"
    "|share|sharing|sidebar|social|subscri|teaser|widget"
    "|(?<![a-z])(?:ads?|bio|date|hidden|meta|more|nav|print|tags)(?![a-z])"
)
_PARAGRAPHS = "p, pre, dd, li, div > br:first-of-type, td > br:first-of-type"
_KEEPS_A_LINE = "\ufdd0"  # A noncharacter, which shields the blank lines of code.
_HEADINGS = ("h2", "h3", "h4")
_MIN_PARAGRAPH = 40
_ARTICLE_SHARE = 0.8
_SIDE_WEIGHT, _WRAPPER_WEIGHT = 0.05, 0.5
_LARGEST_SIDE_PART = 0.3  # Of the article's votes. With more, its name misleads.
_LINK_SHARE, _LINK_SHARE_OF_A_PARAGRAPH = 0.5, 0.9
_LARGEST_LINK_LIST = 20_000


@dataclass(slots=True)
class _Element:
    """A paragraph, or an element that holds one."""

    node: LexborNode
    parent: "_Element | None"
    own_size: int = 0
    size: int = 0
    weight: float = 1.0
    votes: float = 0.0


def article_text(html: str) -> str:
    tree = LexborHTMLParser(html)
    tree.strip_tags(_NO_TEXT, recursive=True)
    if not (tree.body and (elements := _with_votes(tree.body))):
        return _layout(html, main_content=True)
    needed = _ARTICLE_SHARE * elements[tree.body.mem_id].votes
    holders = (own for own in reversed(elements.values()) if own.votes >= needed)
    article = next(own for own in holders if own.node.tag not in ("p", "pre", "dd", "li"))
    for find in (_side_parts, _link_lists):
        for node in list(find(article, elements)):
            node.decompose(recursive=False)
    for node in article.node.css("pre, pre *"):
        for child in [own for own in node.iter(include_text=True) if own.is_text_node]:
            child.replace_with((child.text_content or "").replace("\n", f"\n{_KEEPS_A_LINE}"))
    # Outside a table, the parser would pass over the tags of its rows and cells.
    start = "<table>" if article.node.tag in ("tbody", "tr", "td") else ""
    return _layout(start + (article.node.html or ""), main_content=False)


def _layout(html: str, main_content: bool) -> str:
    """Puts no blank line between paragraphs, since FineWeb's limits on newlines expect none."""
    text: str = extract_plain_text(
        html, main_content=main_content, alt_texts=False, list_bullets=False, comments=False
    )
    return re.sub("\n\n+", "\n", text).replace(_KEEPS_A_LINE, "")


def _size(node: LexborNode) -> int:
    return len(node.text(strip=True))


def _paragraphs(body: LexborNode) -> Iterator[tuple[LexborNode, int]]:
    """Yields the elements that hold running text, with its length less that of its links."""
    for node in body.css(_PARAGRAPHS):
        if (tag := node.tag) in ("p", "pre"):
            if (size := _size(node)) >= _MIN_PARAGRAPH:
                size -= sum(map(_size, node.css("a")))
        else:
            node = node.parent or node if tag == "br" else node
            size = len(node.text(deep=False, strip=True))
        if size >= _MIN_PARAGRAPH:
            yield node, size


def _with_votes(body: LexborNode) -> dict[int, _Element]:
    """Returns the paragraphs and all that hold them, each after its parent, or nothing."""
    elements = {body.mem_id: (root := _Element(body, None))}
    for paragraph, size in _paragraphs(body):
        new, node = [], paragraph
        while (element := elements.get(node.mem_id)) is None:
            new.append(node)
            node = node.parent or body
        for node in reversed(new):
            element = elements[node.mem_id] = _Element(node, element)
        element.own_size = element.size = size
    for element in reversed(elements.values()):
        if element.parent:
            element.parent.size += element.size
    for element in elements.values():
        if element.parent:
            element.weight = element.parent.weight * _weight(element, root.size)
        element.votes = element.weight * element.own_size
    for element in reversed(elements.values()):
        if element.parent:
            element.parent.votes += element.votes
    return elements if root.votes else {}


def _weight(element: _Element, page_size: int) -> float:
    if not _is_side_part(element.node):
        return 1.0
    # A class such as `has-sidebar` wraps the whole page. Comments, though, can outweigh a post.
    is_wrapper = 2 * element.size >= page_size and "comment" not in _names(element.node)
    return _WRAPPER_WEIGHT if is_wrapper else _SIDE_WEIGHT


def _names(node: LexborNode) -> str:
    attributes = node.attrs
    return f"{attributes.get('class') or ''} {attributes.get('id') or ''}"[:500].lower()


@functools.lru_cache(1 << 14)
def _names_a_side_part(names: str) -> bool:
    return bool(_SIDE_NAMES.search(names))


def _is_side_part(node: LexborNode) -> bool:
    if (tag := node.tag) in ("main", "article"):
        return False
    return tag in _SIDE_TAGS or _names_a_side_part(_names(node))


def _side_parts(article: _Element, elements: dict[int, _Element]) -> Iterator[LexborNode]:
    """Leaves a sentence its dates and names, and code its comments."""
    inline = {node.mem_id for node in article.node.css("pre *, code *, p > *, h1, h2, h3")}
    for node in article.node.css(f"[class], [id], {', '.join(_SIDE_TAGS)}"):
        if _is_side_part(node) and (key := node.mem_id) not in inline:
            votes = elements[key].votes if key in elements else 0
            if votes < _LARGEST_SIDE_PART * article.votes:
                yield node


def _link_lists(article: _Element, elements: dict[int, _Element]) -> Iterator[LexborNode]:
    """Goes from the inside out, and not past a large block, so that nesting costs no more."""
    passed_over = {article.node.mem_id}
    for node in reversed(article.node.css(f"p, li, div, {', '.join(_HEADINGS)}")):
        if node.mem_id in passed_over:
            continue
        # A heading may link to itself.
        links = node.css('a[href]:not([href^="#"])' if node.tag in _HEADINGS else "a[href]")
        text = node.text()
        if len(links) + len(text) > _LARGEST_LINK_LIST:
            while node.mem_id not in passed_over:
                passed_over.add(node.mem_id)
                node = node.parent or article.node
        elif links:
            share = _LINK_SHARE_OF_A_PARAGRAPH if node.tag == "p" else _LINK_SHARE
            if sum(map(_size, links)) > share * _size(node):
                yield node
