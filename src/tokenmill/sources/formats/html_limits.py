"""Tells in one pass over a page's tags whether parsing it would cost far more than a real page.

An HTML parser opens each unclosed <font> or <b> again in every later block, so a small page can
make millions of elements, and its time grows with the square of the depth. The limits must hold
before it runs. So this kernel follows the main rules of the standard's tree construction on a stack
of tags, and builds no tree. Its counts are close to the parser's, and not exact.
"""

import numpy as np

from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, to_int64

MAX_DEPTH = 1000
MAX_ELEMENTS = 500_000
MAX_TOTAL_DEPTH = 20_000_000  # Summed over all elements, for pages that are both deep and wide.
_TEXT_FOR_AN_ELEMENT = 64  # In that sum, this many bytes of text count as one.
MAX_ATTRIBUTES = 5000  # In one tag. The parser compares each with all before it.

# What a token is, and the kinds of element, as bits.
_TEXT, _END, _SELF_CLOSING, _VOID, _RAW_TEXT, _IGNORED, _FORMATTING = (1 << n for n in range(7))
_BLOCK, _CELL, _TABLE_PART, _SCOPE, _LIST, _FOREIGN = (1 << n for n in range(7, 13))
_NEVER_NESTED = 1 << 13  # Its start tag ends an open element of its own kind.
_ENDS_ITS_TWIN = 1 << 14  # It does so only if that is the innermost element.
_HOLDS_ITEMS = 1 << 15  # An <li> in this block ends none outside it.
_PLAIN_BLOCKS = (
    "article aside blockquote center dd details dialog dir dl fieldset figcaption figure footer "
    "form h1 header hgroup hr li listing main menu nav ol pre section summary table ul"
)
_TAGS = {
    _VOID: "area base basefont bgsound br col embed frame hr image img input keygen link meta "
    "param source track wbr",
    _RAW_TEXT: "iframe noembed noframes script style textarea title xmp",
    _IGNORED: "body head html",
    _FORMATTING: "a b big code em font i nobr s small strike strong tt u",
    _BLOCK: f"address div p {_PLAIN_BLOCKS}",
    _HOLDS_ITEMS: _PLAIN_BLOCKS,
    _CELL: "applet caption marquee object td template",
    _TABLE_PART: "caption colgroup table tbody td tr",
    _SCOPE: "applet caption marquee object table td template",
    _LIST: "dl ol ul",
    _FOREIGN: "math svg",
    _NEVER_NESTED: "a button caption colgroup dd li nobr table tbody td tr",
    _ENDS_ITS_TWIN: "h1 optgroup option rt",
}
# These end each other, so each goes by one name.
_ALIASES = {"th": "td", "dt": "dd", "thead": "tbody", "tfoot": "tbody", "rp": "rt"}
_ALIASES |= {f"h{level}": "h1" for level in range(2, 7)}
_OPEN, _CLOSE, _SLASH, _BANG, _DASH, _EQUALS, _QUOTE, _APOSTROPHE, _SPACE = b"<>/!-=\"' "
_A, _Z = b"az"
_MASK = (1 << 55) - 1
_NAME, _KIND, _WRITTEN = range(3)  # The columns of a tag. The last hashes its attributes too.


def _hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value * 131 + (byte | 32)) & _MASK
    return value


def _known_tags() -> Ints:
    """Returns rows of a name's hash, the hash that it goes by, and its kind, sorted."""
    rows = []
    for name in {*" ".join(_TAGS.values()).split(), *_ALIASES}:
        usual = _ALIASES.get(name, name)
        kind = sum(flag for flag, names in _TAGS.items() if usual in names.split())
        rows.append((_hash(name), _hash(usual), kind))
    return np.array(sorted(rows), np.int64)


_KNOWN = _known_tags()
_KNOWN_NAMES = _KNOWN[:, 0].copy()
_P, _TABLE, _LI, _DD, _FORM = map(_hash, ("p", "table", "li", "dd", "form"))


def is_within_limits(page: bytes) -> bool:
    """Judges a page in UTF-8."""
    return _is_within_limits(np.frombuffer(page, np.uint8))


@inline_kernel
def _read_name(page: Bytes, at: int) -> tuple[int, int]:
    """Returns the hash of the tag's name that starts here, and where it ends."""
    name = 0
    while at < len(page) and page[at] > _SPACE and page[at] != _SLASH and page[at] != _CLOSE:
        name = (name * 131 + (to_int64(page[at]) | 32)) & _MASK
        at += 1
    return name, at


@inline_kernel
def _read_attributes(page: Bytes, at: int) -> tuple[int, int, int]:
    """Returns about how many attributes a tag has, their hash, and where its > is."""
    count = written = quote = 0
    previous = _SPACE
    while at < len(page) and (quote or page[at] != _CLOSE):
        byte = to_int64(page[at])
        written = (written * 131 + byte) & _MASK
        if quote:
            quote = 0 if byte == quote else quote
        elif previous == _EQUALS and byte in (_QUOTE, _APOSTROPHE):
            quote = byte
            count += 1
        elif byte > _SPACE and (page[at - 1] <= _SPACE or page[at - 1] == _SLASH):
            count += 1
        if byte > _SPACE:
            previous = byte
        at += 1
    return count, written, at


@inline_kernel
def _after_comment(page: Bytes, at: int) -> int:
    """Passes over a comment or a doctype, given the place of its !."""
    is_comment = at + 2 < len(page) and page[at + 1] == _DASH and page[at + 2] == _DASH
    while at < len(page):
        if page[at] == _CLOSE:
            end = at - 1 if page[at - 1] == _BANG else at
            if not is_comment or (page[end - 1] == _DASH and page[end - 2] == _DASH):
                break
        at += 1
    return at + 1


@inline_kernel
def _end_of_raw_text(page: Bytes, at: int, name: int) -> int:
    while at + 1 < len(page):
        if page[at] == _OPEN and page[at + 1] == _SLASH and _read_name(page, at + 2)[0] == name:
            return at
        at += 1
    return len(page)


@inline_kernel
def _find(tags: Ints, count: int, name: int, barriers: int) -> int:
    """Returns the place of the last tag with a name, or -1 if a barrier comes first."""
    for place in range(count - 1, -1, -1):
        if tags[place, _NAME] == name:
            return place
        if tags[place, _KIND] & barriers:
            break
    return -1


@inline_kernel
def _find_open(stack: Ints, depth: int, name: int, kind: int) -> int:
    """Returns the place of the open element that a tag ends, or -1."""
    if name == _TABLE and not kind & _END:
        return _find(stack, depth, name, _CELL)
    if kind & _TABLE_PART:
        for place in range(depth - 1, -1, -1):
            if stack[place, _NAME] == name or stack[place, _NAME] == _TABLE:
                return place if stack[place, _NAME] == name else -1
        return -1
    if name in (_LI, _DD):
        return _find(stack, depth, name, _SCOPE | (_LIST if kind & _END else _HOLDS_ITEMS))
    passes_blocks = kind & (_BLOCK | _CELL | _FORMATTING) or not kind & _END
    return _find(stack, depth, name, _SCOPE if passes_blocks else _SCOPE | _BLOCK)


@inline_kernel
def _copy(source: Ints, place: int, target: Ints, new_place: int) -> None:
    for column in range(3):
        target[new_place, column] = source[place, column]


@inline_kernel
def _remove(tags: Ints, count: int, place: int) -> int:
    for later in range(place + 1, count):
        _copy(tags, later, tags, later - 1)
    return count - 1


@inline_kernel
def _close(stack: Ints, depth: int, place: int, unclosed: Ints, waiting: int) -> tuple[int, int]:
    """Ends the element at a place. Returns the depth, and how many tags wait to be opened again."""
    if stack[place, _KIND] & _FORMATTING:
        stack[place, _KIND] = 0  # Its own tag ends it, so it is not opened again.
        for inner in range(place, depth):
            if stack[inner, _KIND] & _BLOCK:  # A block outlives the formatting around it.
                return _remove(stack, depth, place), waiting
    for inner in range(depth - 1, place - 1, -1):
        if stack[inner, _KIND] & _CELL:  # Formatting never leaves a cell.
            waiting = 0
        elif stack[inner, _KIND] & _FORMATTING:
            _copy(stack, inner, unclosed, waiting)
            waiting += 1
    return place, waiting


@inline_kernel
def _forget_third_twin(stack: Ints, depth: int, name: int, written: int) -> None:
    """The parser opens only the last three again of the tags that are written alike."""
    twins = 0
    for place in range(depth - 1, -1, -1):
        if stack[place, _KIND] & _CELL:
            return
        if stack[place, _KIND] & _FORMATTING and stack[place, _NAME] == name:
            twins += stack[place, _WRITTEN] == written
            if twins == 3:
                stack[place, _KIND] = 0
                return


@inline_kernel
def _next_token(page: Bytes, at: int) -> tuple[int, int, int, int, int]:
    """Reads a tag, a comment or some text.

    Returns its name, its kind, the count and the hash of its attributes, and where it ends.
    """
    if page[at] == _OPEN and page[at + 1] == _BANG:
        return 0, _IGNORED, 0, 0, _after_comment(page, at + 1)
    start = at + 2 if page[at + 1] == _SLASH else at + 1
    if page[at] != _OPEN or not _A <= page[start] | 32 <= _Z:
        at += 1
        while at < len(page) and page[at] != _OPEN:
            at += 1
        return 0, _TEXT, 0, 0, at
    kind = _END if start == at + 2 else 0
    name, at = _read_name(page, start)
    attributes, written, at = _read_attributes(page, at)
    row = min(to_int64(np.searchsorted(_KNOWN_NAMES, name)), len(_KNOWN) - 1)
    if _KNOWN_NAMES[row] == name:
        name, kind = _KNOWN[row, 1], kind | _KNOWN[row, 2]
    if page[at - 1] == _SLASH:
        kind |= _SELF_CLOSING
    return name, kind, attributes, written, at + 1


@inline_kernel
def _stays_open(stack: Ints, depth: int, kind: int) -> bool:
    if kind & _SELF_CLOSING:  # Only SVG and MathML honour <tag/>.
        for place in range(depth):
            kind |= stack[place, _KIND] & _FOREIGN
        if kind & _FOREIGN:
            return False
    return not kind & _VOID


@inline_kernel
def _close_for_tag(
    stack: Ints, depth: int, unclosed: Ints, waiting: int, name: int, kind: int
) -> tuple[int, int]:
    """Ends the elements that a tag ends, in so many words or by implication."""
    if kind & (_END | _NEVER_NESTED):
        place = _find(unclosed, waiting, name, 0) if kind & _FORMATTING else -1
        if place >= 0:
            return depth, _remove(unclosed, waiting, place)
        place = _find_open(stack, depth, name, kind)
        if place >= 0:
            depth, waiting = _close(stack, depth, place, unclosed, waiting)
    if kind & _BLOCK and not kind & _END:
        place = _find(stack, depth, _P, _SCOPE | _BLOCK)
        if place >= 0:
            depth, waiting = _close(stack, depth, place, unclosed, waiting)
    if kind & _ENDS_ITS_TWIN and not kind & _END and depth and stack[depth - 1, _NAME] == name:
        depth -= 1
    return depth, waiting


@inline_kernel
def _is_ignored(stack: Ints, depth: int, name: int, kind: int) -> bool:
    """The parser passes over a cell outside any table, and a form inside another."""
    if kind & _TABLE_PART and name != _TABLE:
        return _find(stack, depth, _TABLE, 0) < 0
    if name == _FORM and not kind & _END:
        return _find(stack, depth, _FORM, 0) >= 0
    return bool(kind & _IGNORED)


@kernel
def _is_within_limits(page: Bytes) -> bool:
    # A token adds at most one tag to these two, so the check on their sum keeps both in bounds.
    stack, unclosed = np.empty((MAX_DEPTH + 1, 3), np.int64), np.empty((MAX_DEPTH + 1, 3), np.int64)
    at = depth = waiting = elements = total_depth = 0
    while at + 2 < len(page):
        start = at
        name, kind, attributes, written, at = _next_token(page, at)
        if attributes > MAX_ATTRIBUTES:
            return False
        if _is_ignored(stack, depth, name, kind):
            continue
        depth, waiting = _close_for_tag(stack, depth, unclosed, waiting, name, kind)
        if kind & _END:
            continue
        while waiting and (name == _TABLE or not kind & _BLOCK):
            waiting -= 1
            _copy(unclosed, waiting, stack, depth)
            depth, elements, total_depth = depth + 1, elements + 1, total_depth + depth
        if kind & _TEXT:  # resiliparse reads a text again for each block around it.
            total_depth += depth * ((at - start) // _TEXT_FOR_AN_ELEMENT)
        else:
            elements, total_depth = elements + 1, total_depth + depth
            if _stays_open(stack, depth, kind):
                if kind & _RAW_TEXT:
                    at = _end_of_raw_text(page, at, name)
                if kind & _FORMATTING:
                    _forget_third_twin(stack, depth, name, written)
                stack[depth, _NAME], stack[depth, _KIND] = name, kind
                stack[depth, _WRITTEN] = written
                depth += 1
        if depth + waiting > MAX_DEPTH or elements > MAX_ELEMENTS or total_depth > MAX_TOTAL_DEPTH:
            return False
    return True
