"""The explorer in a real browser."""

import re
import threading

import pytest

from support.exploring import HOSTILE, LIMIT
from tokenmill.deployments.explorer import serving_explorer
from tokenmill.web.explorer import document_pages, search, store_pages

pytestmark = pytest.mark.service


@pytest.fixture(scope="module")
def address(explored):
    with serving_explorer([explored.store], 0, "token") as own:
        yield own


@pytest.fixture
def tab(page, address):
    """Starts on the dataset's page. No script may fail, and nothing may be fetched elsewhere."""
    complaints = []
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda r: r.url.startswith(address) or complaints.append(r.url))
    page.goto(f"{address}/?token=token")
    page.get_by_role("link", name="test", exact=True).click()
    yield lambda name: page.get_by_label("This version").get_by_role("link", name=name).click()
    assert complaints == []


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    return expect(locator)


def test_a_limit_moves_by_mouse_and_keyboard_and_its_address_can_be_shared(page, tab, explored):
    def assert_counted():
        limit = float(page.get_by_role("spinbutton").input_value())
        scores = (explored.row(n)["score"] for n in explored.named(None) + explored.named("where"))
        expect(page.get_by_label("the line for the recipe", exact=True)).to_contain_text(
            f"value: {limit:g}}}"
        )
        expect(page.locator("#documents")).to_have_text(str(sum(s >= limit for s in scores)))
        return limit

    tab("Thresholds")
    assert assert_counted() == LIMIT
    box = page.get_by_role("slider").bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], middle, steps=20)
    page.mouse.up()
    assert (dragged := assert_counted()) == pytest.approx(0.6, abs=0.02)
    page.keyboard.press("ArrowLeft")
    assert assert_counted() < dragged
    page.get_by_role("spinbutton").fill("0.15")
    assert_counted()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").endswith("value: 0.15}]")

    page.locator("#outside a").first.click()
    expect(page.locator("#why")).to_contain_text("which fails >= 0.3")
    page.go_back()
    assert assert_counted() == 0.15
    page.reload()
    assert assert_counted() == 0.15
    page.go_back()
    expect(page.get_by_role("heading", name="History")).to_be_visible()


def test_the_keyboard_leads_from_the_funnel_to_a_near_copy(page, tab):
    def follow(text):
        while page.evaluate("document.activeElement.closest('a')?.textContent") != text:
            page.keyboard.press("Tab")
        with page.expect_navigation():
            page.keyboard.press("Enter")

    for text in ("Funnel", "near duplicate", "close"):
        follow(text)
    assert page.locator("del").all_inner_texts() == ["swapped "]


def test_a_search_shows_matches_as_it_goes_and_can_be_stopped(page, tab, explored, monkeypatch):
    may_go_on, starts = threading.Event(), []

    def held_up(table, wanted, text, start):
        starts.append(start)
        assert len(starts) < 4 or may_go_on.wait(90)
        return search.search(table, wanted, text, start)

    monkeypatch.setattr(search, "MAX_MATCHES", 2)
    monkeypatch.setattr(document_pages, "search", held_up)
    tab("Documents")
    page.get_by_label("Source").select_option("web")
    page.get_by_role("searchbox").fill("text 0-2")
    page.keyboard.press("Enter")
    expect(page.locator("#found")).to_have_text("6")
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("link", name="Search on")).to_be_focused()
    may_go_on.set()
    assert page.locator(".documents li").count() == 6
    page.keyboard.press("Enter")
    expect(page.locator("#searched")).to_have_text("100.0%")
    wanted = sorted(row["name"] for row in explored.rows if "Text 0-2" in row["text"])
    assert sorted(page.locator(".documents a").all_inner_texts()) == wanted


def test_a_comparison_that_takes_long_arrives_by_itself(page, tab):
    store_pages._comparison.cache_clear()
    with store_pages._one_comparison:
        tab("Changes")
        expect(page.get_by_role("status")).to_contain_text("being compared")
    expect(page.locator("#documents")).to_contain_text("removed, now dropped as where")


def test_a_hostile_document_does_nothing(page, tab):
    tab("Documents")
    page.get_by_role("searchbox").fill("<script>")
    page.get_by_role("button", name="Show").click()
    page.locator(".documents a").first.click()
    expect(page.locator("#text")).to_contain_text(HOSTILE[:-1])
    assert page.locator("img").count() == 0


OVERFLOWING = """() => [...document.querySelectorAll("main *")].filter(element =>
    !element.closest("svg") && element.getBoundingClientRect().right >
        (element.parentElement.closest("section, html")).getBoundingClientRect().right + 1
).map(element => element.outerHTML.slice(0, 120))"""

# The least contrast of any text with what lies behind it, as WCAG defines it.
LEAST_CONTRAST = r"""() => {
    const light = colour => colour.match(/[\d.]+/g).slice(0, 3).map(value => value / 255)
        .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
        .reduce((sum, v, n) => sum + v * [0.2126, 0.7152, 0.0722][n], 0.05);
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
    };
    const hasText = e => [...e.childNodes].some(node => node.nodeType == 3 && node.data.trim());
    return Math.min(...[...document.querySelectorAll("body *")].filter(hasText).map(element => {
        const ratio = light(getComputedStyle(element).color) / light(behind(element));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.mark.parametrize(
    ("width", "scheme"), [(390, "light"), (390, "dark"), (1280, "dark"), (1280, "light")]
)
def test_every_page_fits_and_can_be_read(page, tab, width, scheme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)

    def check():
        page.wait_for_load_state()
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url
        assert page.evaluate(OVERFLOWING) == [], page.url
        assert page.evaluate(LEAST_CONTRAST) >= 4.5, page.url

    for name in ("Overview", "Funnel", "Thresholds", "Near copies", "Changes", "Training"):
        tab(name)
        check()
    page.get_by_label("long_chats").select_option("split")
    page.get_by_label("Step", exact=True).fill("1")
    page.get_by_role("button", name="Show").click()
    page.wait_for_url(re.compile("step=1"))
    check()
    page.get_by_role("link", name="chats, document").first.click()
    check()
    tab("Documents")
    check()
    page.get_by_role("link", name="tokenmill").click()
    check()
