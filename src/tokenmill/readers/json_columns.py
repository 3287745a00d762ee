"""Decodes the type arrow.json, in which `datasets` stores fields of mixed shape, at any depth."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from tokenmill.documents.texts import Texts, texts_of, with_nulls
from tokenmill.documents.whole_record import with_spelling
from tokenmill.readers.json_values import LENIENT_DECODER, SURROGATE
from tokenmill.readers.spec import ReadSpec

Decoder = Callable[[Any], Any]


def has_json(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(has_json, inner))


def decoder_for(kind: pa.DataType, keeps_spelling: bool) -> Decoder:
    """Returns a function that decodes the JSON in one Python value of this type."""
    if isinstance(kind, pa.JsonType):
        return partial(_decoded, keeps_spelling=keeps_spelling)
    if pa.types.is_struct(kind):
        fields = {f.name: decoder_for(f.type, keeps_spelling) for f in kind if has_json(f.type)}
        return lambda row: row and {k: fields[k](v) if k in fields else v for k, v in row.items()}
    if pa.types.is_map(kind):
        decode = decoder_for(kind.item_type, keeps_spelling)
        return lambda entries: entries and {key: decode(item) for key, item in entries.items()}
    if not has_json(kind):
        return lambda value: value
    decode = decoder_for(kind.value_type, keeps_spelling)
    return lambda items: items and list(map(decode, items))


def _decoded(spelling: str | None, keeps_spelling: bool = False) -> Any:
    if spelling is None:
        return None
    try:
        value = LENIENT_DECODER.decode(spelling)
    except (ValueError, RecursionError):  # Arrow does not check that it is JSON.
        return spelling
    return with_spelling(value, spelling) if keeps_spelling else value


def texts_in(column: Texts, spec: ReadSpec) -> Texts:
    """Returns the strings of a column of JSON. Any other value is a text as it is spelled."""

    def text_of(spelling: bytes | None) -> bytes | None:
        try:
            value = _decoded(None if spelling is None else spelling.decode())
        except UnicodeDecodeError:
            return spelling
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            value = spec.join_list(value)
        if isinstance(value, str):
            return SURROGATE.sub("\ufffd", value).encode()
        return None if value is None else spelling

    texts = list(map(text_of, column.to_pylist()))
    nulls = [row for row, text in enumerate(texts) if text is None]
    return with_nulls(texts_of([text or b"" for text in texts]), nulls)
