"""Loads the report's template, with the filters that make any text safe and fit for the page."""

import re
from importlib.resources import files

import jinja2
from markupsafe import Markup

from tokenmill.display import byte_size, counted, printable, record_location

# These stay on one line if they can: a long name, and a count such as "3 too short".
_UNIT = re.compile(r"(\S{20,}|\d[\d,]* (?:too short|too long|no tokens),?)")
# A long name may wrap after a separator, and a SHA-256 in its middle.
_NAME_PART = re.compile(r"[0-9a-f]{32}|[^-_./]+[-_./]*|[-_./]+")


def page_template() -> jinja2.Template:
    """Returns the page's template, which escapes HTML and spells out control characters."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        number="{:,}".format, counted=counted, byte_size=byte_size, percent=percent, wrapped=wrapped
    )
    environment.globals["record_location"] = record_location
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def percent(share: float) -> str:
    """Returns a share as in `12.5%`, and never rounds it to nothing or to everything."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def wrapped(text: str) -> Markup:
    """Escapes text, and lets a long name in it wrap between its parts if no line can hold it."""
    pieces = _UNIT.split(printable(text))
    pieces[1::2] = [
        Markup('<bdi class="name">{}</bdi>').format(Markup("<wbr>").join(_NAME_PART.findall(word)))
        for word in pieces[1::2]
    ]
    return Markup().join(pieces)
