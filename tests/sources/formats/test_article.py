"""What `html: article` takes from a page, and what it leaves."""

import pytest

from tokenmill.sources.formats.article import article_text

FIRST = "The mill on the river ground the grain of seven villages for two hundred years."
SECOND = "Its wheel was rebuilt after the flood, with oak from the hills above the valley."
OTHER = "Readers also liked these ten stories about bridges, which you will never believe."
STORY = f"<p>{FIRST}</p><p>{SECOND}</p>"


def lines(body):
    return article_text(f"<!doctype html><body>{body}").split("\n")


@pytest.mark.parametrize(
    "body",
    [
        f"<nav><a href=/>Home</a></nav><div>{STORY}</div><footer><p>{OTHER}</p></footer>",
        f"<div><div>{STORY}</div><div>Tuesday</div></div><div id=Sidebar><p>{OTHER}</p></div>",
        f"<div class=has-sidebar><div>{STORY}</div><aside><p>{OTHER}</p></aside></div>",
        f"<article class=tags-mills>{STORY}</article><div class=comments>{f'<p>{OTHER}' * 6}</div>",
        f"<div><p>{FIRST}<div class=newsletter><p>{OTHER}</div><p>{SECOND}</div>",
        f"<div>{STORY}<ul><li><a href=/a>{OTHER}</a><li><a href=/b>More</a></ul></div>",
        f"<div>{STORY}<script>{OTHER}</script><button>Print</button></div>",
        f"<div>Menu</div><div>{FIRST}<br><br>{SECOND}</div>",
        f"<table><tr><td>Menu<td>{FIRST}<br>{SECOND}</table>",
        f"<div class=comment><p>{FIRST}</div><div class=comment><p>{SECOND}</div>",
        f"{'<div>' * 990}{STORY}",
    ],
    ids=[
        *("footer", "sidebar", "wrapper", "long comments", "inset", "links", "script"),
        *("breaks", "table layout", "forum", "deep"),
    ],
)
def test_the_story_is_found(body):
    assert lines(body) == [FIRST, SECOND]


def test_code_keeps_its_comments_a_sentence_its_date_and_a_heading_its_anchor():
    code = "<pre><span class=comment># Grind it.</span>\n\n  grind(a &lt; b)</pre>"
    sentence = "<p>It opened in <span class=date>1804</span>, says <a href=/a>the archive</a>."
    heading = "<h2><a href=#history>History</a></h2>"
    assert lines(f"<div>{STORY}{heading}{code}{sentence}</div>")[2:] == [
        "History",
        "# Grind it.",
        "",
        "  grind(a < b)",
        "It opened in 1804, says the archive.",
    ]


@pytest.mark.parametrize(
    ("page", "text"),
    [("", ""), ("<frameset></frameset>", ""), ("<nav>Home</nav><p>A short note.", "A short note.")],
)
def test_a_page_without_paragraphs_gives_what_it_has(page, text):
    assert article_text(page) == text
