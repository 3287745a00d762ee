"""A template spells out lists, such as a question's choices."""

import pytest

from support.corpora import jsonl, parquet
from tokenmill import InputError

FILES = {"a.jsonl": jsonl, "a.parquet": parquet}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("choices", "field"),
    [
        (["Rye", None, "Oats"], "choices"),
        ({"text": ["Rye", "Oats"], "label": ["A", "B"]}, "choices.text"),
        ([{"text": "Rye", "label": "A"}, {"text": "Oats", "label": "B"}], "choices.text"),
    ],
)
def test_a_list_gives_a_line_for_each_item(read, name, choices, field):
    content, template = FILES[name]([{"q": "Which?", "choices": choices}]), f"{{q}} {{{field}}}"
    assert read(name, content, template=template) == ["Which? Rye\nOats"]
    assert read(name, content, template=template, list_separator=", ") == ["Which? Rye, Oats"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("template", "cause"), [("{choices}", "name a field inside it"), ("{choices.txet}", "no field")]
)
def test_a_list_of_objects_needs_one_of_their_fields(read, name, template, cause):
    with pytest.raises(InputError, match=cause):
        read(name, FILES[name]([{"choices": [{"text": "Rye"}]}]), template=template)
