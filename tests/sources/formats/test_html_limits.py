"""A page that would cost the parser too much is dropped, and sloppy real markup is not."""

import random

import pytest
from resiliparse.parse.html import HTMLTree

from support.building import build
from support.cleaning import page, response
from support.corpora import write
from tokenmill.sources.formats.html_limits import MAX_ELEMENTS, is_within_limits


def repeated(markup, count):
    return "".join(markup.replace("#", str(number)) for number in range(count)).encode()


COSTLY = {
    "nested": repeated("<div>a", 8000),
    "slashes that close nothing": repeated("<div/>a", 2000),
    "stray end tags": repeated("<div></span></p>a", 2000),
    "fonts in paragraphs": repeated("<p><font size=#>a", 4000),
    "fonts in closed blocks": repeated("<DIV><FONT size=#>a</DIV>", 2000),
    "few fonts before many blocks": b"<p>" + repeated("<b id=#>", 300) + repeated("<p>a", 2000),
    "wide": repeated("<br>", 500_001),
    "deep and wide": repeated("<div>", 900) + repeated("<p>a", 30_000),
    "attributes": b"<p" + repeated(" a#=1", 6000) + b">",
}
SLOPPY = {
    "paragraphs": repeated("<p>a", 5000),
    "items": b"<ul>" + repeated("<li><span>a", 5000),
    "terms": b"<dl>" + repeated("<dt>a<dd>b", 5000),
    "options": b"<select>" + repeated("<option value=#>a", 5000),
    "fonts in cells": b"<table>" + repeated("<tr><th><b>a<td><font size=#>b", 5000),
    "the same font": repeated("<p><font face=Arial>a</p>", 5000),
    "anchors": repeated("<a name=#>a", 5000),
    "spans in links": repeated("<a href=#><span>a</a>", 5000),
    "crossed tags": repeated("<b><i>a</b></i>", 5000),
    "tables": repeated("<table><tr><td>a</td></tr>", 5000),
    "svg": b"<svg>" + repeated('<path d="M# 0"/>', 5000) + b"</svg>",
    "a script": b"<script>" + repeated("x = '<div>';", 5000) + b"</SCRIPT>",
    "a comment": b"<!--" + repeated("<div>", 5000) + b"-->",
    "markup in values": repeated('<img alt="a > <div>">', 5000),
    "comparisons": repeated("1 < 2 <3 ", 5000),
}


@pytest.mark.parametrize("shape", COSTLY)
def test_a_costly_page_is_past_the_limits(shape):
    assert not is_within_limits(COSTLY[shape])


@pytest.mark.parametrize("shape", SLOPPY)
def test_unclosed_tags_that_the_parser_ends_are_within_them(shape):
    assert not HTMLTree.parse(SLOPPY[shape].decode()).document.query_selector("* " * 20)
    assert is_within_limits(SLOPPY[shape])


def test_the_limit_on_depth_is_1000():
    assert [is_within_limits(repeated("<div>", depth)) for depth in (1000, 1001)] == [True, False]


def test_tag_soup_that_passes_gives_the_parser_no_more_elements_than_the_limit():
    rng, passed = random.Random(0), 0
    names = ["p", "div", "font", "b", "a", "span", "li", "ul", "td", "tr", "table", "h1", "form"]
    for _ in range(150):
        forms = rng.choices(["<{}>", "<{} id=#>", "</{}>", "a<{}>"], k=rng.randint(2, 5))
        soup = repeated("".join(form.format(rng.choice(names)) for form in forms) + "a", 1200)
        if is_within_limits(soup):
            passed += 1
            elements = HTMLTree.parse(soup.decode()).document.query_selector_all("*")
            assert len(elements) <= MAX_ELEMENTS, soup[:80]
    assert passed > 20


def test_a_page_that_is_cut_off_anywhere_is_within_them():
    whole = b"<!doctype html><!-- a --><p id='a' b=\"c\"/><script>a</script></p><svg/><"
    assert all(is_within_limits(whole[:size]) for size in range(len(whole) + 1))


@pytest.mark.parametrize("extractor", ["article", "resiliparse", "trafilatura"])
def test_such_a_page_is_dropped_and_counted(store, data, extractor):
    text = "The ferry crosses the harbour twice a day, and once on Sundays."
    crawl = response(COSTLY["fonts in paragraphs"]) + response(page(text).encode())
    built = build(store, {"path": write(data, {"a.warc": crawl}), "html": extractor})
    assert (built.texts(), built.source["dropped"]) == ([text], {"page_too_large": 1})


def test_a_long_text_counts_for_each_element_around_it():
    text = b"<p>" + b"word " * 2_000_000
    assert [is_within_limits(b"<div>" * depth + text) for depth in (50, 900)] == [True, False]
