"""The base of every section of a recipe, and the kinds of value that sections share."""

import difflib
import os
import re
import string
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    model_validator,
)

from tokenmill.display import listed, quoted
from tokenmill.storage import urls

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = r"\s*([0-9][0-9_]{0,20}(?:\.[0-9]{1,9})?)\s*([kKmMgGtT]i?)?[bB]?\s*"
PERCENT = r"^\s*([0-9]{1,3}(?:\.[0-9]{1,12})?)\s*%\s*$"


def _number_fields(schema: dict[str, Any]) -> None:
    """Numbers the keys for Prefect's form, since Prefect's database sorts them."""
    for position, field in enumerate(schema["properties"].values()):
        field["position"] = position


class Section(BaseModel):
    """A frozen mapping of recipe keys, which refuses any key that it does not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        json_schema_extra=_number_fields,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        for name in value if isinstance(value, dict) else ():
            if name not in cls.model_fields:
                near = difflib.get_close_matches(str(name).lower(), cls.model_fields, 1)
                known = f"The keys here are {listed(cls.model_fields, 30)}"
                hint = f"Did you mean {quoted(near[0])}?" if near else known
                raise ValueError(f"unknown key {quoted(str(name))}. {hint}")
        return value

    @classmethod
    def lent_keys(cls) -> list[str]:
        """Names the keys that it gives to a larger section."""
        return list(cls.model_fields)

    @classmethod
    def taken_from(cls, owner: "Section") -> Self:
        """Returns this section's keys with the values that they have in a larger section."""
        return cls.model_construct(**{name: getattr(owner, name) for name in cls.lent_keys()})


S = TypeVar("S", bound=Section)


def with_keys_of(parts: Sequence[type[Section]]) -> Callable[[type[S]], type[S]]:
    """Gives a section the keys of these steps, each of which declares its own."""

    def extend(section: type[S]) -> type[S]:
        fields: dict[str, Any] = {
            name: (part.model_fields[name].annotation, part.model_fields[name])
            for part in reversed(parts)
            for name in part.lent_keys()
        }
        origin: dict[str, Any] = {"__doc__": section.__doc__, "__module__": section.__module__}
        return create_model(section.__name__, __base__=section, **origin, **fields)

    return extend


def _size(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(_SIZE, value)):
        raise ValueError(f"{quoted(value)} is not a size. Write one like 4096, 12MB or 2GiB")
    return int(Decimal(found[1].replace("_", "")) * _UNITS[(found[2] or "").lower()])


def _volume(value: Any) -> Any:
    """Reads the size of a shard or a corpus, which people also count in billions of tokens."""
    if isinstance(value, str) and (
        found := re.fullmatch(r"\s*(\d{1,3}(?:\.\d+)?)\s*[bB]\s*", value)
    ):
        raise ValueError(
            f"{quoted(value)} may mean bytes or billions. This is a size in bytes of text, of "
            f"which a token covers about 4. Write {found[1]}GB for billions, or {found[1]} alone"
        )
    return value


def share_of(percent: str) -> Decimal | None:
    """Reads a text such as "0.1%". Returns None if it is not a percentage."""
    found = re.match(PERCENT, percent)
    return Decimal(found[1]) / 100 if found else None


def _share(value: Any) -> Any:
    share = share_of(value) if isinstance(value, str) else None
    return value if share is None else float(share)


def _name(value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", value, re.ASCII):
        raise ValueError(
            f"{quoted(value)} cannot be a name. Use up to 100 ASCII letters, digits, "
            '"_", "-" and ".", and start with a letter or a digit'
        )
    return value


def _text(value: str) -> str:
    if re.search("[\ud800-\udfff]", value):
        raise ValueError("it holds a lone surrogate, which is not text")
    return value


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Returns each piece of plain text with the name of the field after it, if there is one."""
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError("its braces do not pair up. Write {{ and }} for plain ones") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise ValueError("put only a field's name between braces, as in {title}")
    return [(plain, name) for plain, name, _, _ in parsed]


class PlacedText(str):
    """A text from another file than the recipe. If it is a path, it starts at that one's folder."""

    folder: str | None


def _path_as_text(value: Any, info: ValidationInfo) -> Any:
    if info.context:  # The validators of this same value come next.
        info.context["folder"] = getattr(value, "folder", info.context["recipe_folder"])
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def checked_location(value: str, info: ValidationInfo) -> str:
    """Checks a path or a URL, and makes it absolute if the recipe's folder is known."""
    if not value or "\0" in value:
        raise ValueError("a path cannot be empty or hold a NUL")
    if re.search(r"[\ud800-\udc7f\udd00-\udfff]", value):  # The others stand for raw bytes.
        raise ValueError(f"{quoted(value)} holds a lone surrogate, which no path can")
    return urls.absolute(value, info.context["folder"]) if info.context else value


def _text_or(kind: str, pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": "string", "pattern": pattern}, {"type": kind}]})


Positive = Annotated[int, Field(strict=True, gt=0, lt=2**62)]
Size = Annotated[Positive, BeforeValidator(_size), _text_or("integer", f"^{_SIZE}$")]
Volume = Annotated[Size, BeforeValidator(_volume)]
Share = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_share), _text_or("number", PERCENT)]
ShareOrAll = Annotated[
    float, Field(ge=0, le=1), BeforeValidator(_share), _text_or("number", PERCENT)
]
Name = Annotated[str, AfterValidator(_name)]
TextOrEmpty = Annotated[str, AfterValidator(_text)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_text)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]
PathText = Annotated[str, BeforeValidator(_path_as_text)]
Location = Annotated[PathText, AfterValidator(checked_location)]
