"""A template comes from a stranger's model, so it gets no way out and only so much room."""

import pytest

from support.chats import chat
from tokenmill import InputError
from tokenmill.tokenizer.chat import BadChat, Conversation
from tokenmill.tokenizer.chat import template as sandbox
from tokenmill.tokenizer.chat.template import ChatTemplate


def render(source):
    return ChatTemplate(source, {"bos": "<s>"}).render(Conversation(**chat("Hi", "Hello")), 0)


def test_the_date_is_fixed_and_json_is_written_as_transformers_writes_it():
    source = "{{ bos_token }}{{ strftime_now('%d %b %Y') }} {{ {'b': '<é>', 'a': 1} | tojson }}"
    assert render(source) == '<s>01 Jan 2026 {"b": "<é>", "a": 1}'


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(content='x') }}",
        "{% include 'other.jinja' %}",
        "{{ lipsum() }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_reaches_nothing_but_the_chat(source):
    with pytest.raises(BadChat, match="the chat template refuses it"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ ('a' * 99999).replace('a', 'b' * 99999) }}",
        "{{ range(99999) | join('b' * 99999) }}",
        "{{ messages | tojson(indent=10 ** 10) }}",
        "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}"
        "{% endfor %}",
        "{% set s = 'a' * 99999 %}{% for _ in range(99999) %}{{ s }}{% endfor %}",
    ],
)
def test_a_template_cannot_fill_the_memory(source):
    with pytest.raises(InputError, match="characters of one chat, the limit"):
        render(source)


def test_a_template_cannot_run_for_ever(monkeypatch):
    monkeypatch.setattr(sandbox, "_MIN_SECONDS", 0.05)
    with pytest.raises(InputError, match="seconds on one chat, the limit"):
        render("{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3)


def test_a_mistake_in_a_template_has_its_line():
    with pytest.raises(InputError, match="not valid Jinja: line 2"):
        render("Hi\n{% for %}")
