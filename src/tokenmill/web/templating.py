"""The templates of the report and the explorer, which escape HTML and control characters."""

import json
import re
from functools import cache, partial

import jinja2
from markupsafe import Markup

from tokenmill.display import byte_size, counted, printable, record_location
from tokenmill.web.drops import reason_label

# These stay on one line if they can: a long name, and a count such as "3 too short".
_UNIT = re.compile(r"(\S{20,}|\d[\d,]* (?:too short|too long|no tokens),?)")
# A long name may wrap after a separator, and a SHA-256 in its middle.
_NAME_PART = re.compile(r"[0-9a-f]{32}|[^-_./]+[-_./]*|[-_./]+")


@cache
def environment() -> jinja2.Environment:
    found = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    found.filters.update(number="{:,}".format, counted=counted, byte_size=byte_size)
    found.filters.update(percent=percent, wrapped=wrapped, reason=reason_label, value=shown_value)
    found.filters["json"] = partial(json.dumps, ensure_ascii=False)
    found.globals["record_location"] = record_location
    return found


def percent(share: float) -> str:
    """Returns a share as in `12.5%`, and never rounds it to nothing or to everything."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def shown_value(value: object) -> str:
    """Spells an attribute's value."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 10**5 else f"{value:,.5g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def wrapped(text: str) -> Markup:
    """Escapes text, and lets a long name in it wrap between its parts if no line can hold it."""
    pieces = _UNIT.split(printable(text))
    pieces[1::2] = [
        Markup('<bdi class="name">{}</bdi>').format(Markup("<wbr>").join(_NAME_PART.findall(word)))
        for word in pieces[1::2]
    ]
    return Markup().join(pieces)
