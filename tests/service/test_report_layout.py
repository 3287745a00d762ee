"""In a real browser, nothing in a crowded report is cut off or broken up."""

import pytest

from support.crowded import ARABIC, build_crowded

pytestmark = pytest.mark.service

CUT_OFF = """() => [...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect();
    const frame = element.parentElement.closest("svg, td, section, html").getBoundingClientRect();
    const overflows = !element.closest("svg") && element.clientWidth && (
        element.scrollWidth > element.clientWidth + 1 ||
        getComputedStyle(element).overflowY != "visible");
    return box.width && (overflows || box.left < frame.left - 1 || box.right > frame.right + 1 ||
        box.top < frame.top - 1 || box.bottom > frame.bottom + 1);
}).map(element => element.outerHTML.slice(0, 120))"""

# The corpus's own text is left out, since it may hold a word that no line can.
BROKEN_WORDS = r"""() => {
    const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let node; node = walker.nextNode();) {
        if (node.parentElement.closest("pre")) continue;
        for (const word of node.data.matchAll(/[\p{L}\p{N}]+(,\d{3})*/gu)) {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map(box => Math.round(box.top)));
            if (lines.size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module", params=[12, 30])
def crowded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    return build_crowded(folder / "store", folder / "data", request.param)


def test_long_lists_are_folded_and_nothing_is_cut_off_or_broken_up(crowded, page):
    assert len(crowded.source["dropped"]) == 6
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(f"file://{crowded.result.report}")
        assert page.locator(".example:visible").count() == 0
        assert page.locator(".sources td:first-child:visible").count() == 6
        page.get_by_text("more sources").last.click()
        names = page.locator(".sources td:first-child:visible").all_text_contents()
        assert names == [source["name"] for source in crowded.manifest["sources"]]

        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CUT_OFF) == []
        assert page.evaluate(BROKEN_WORDS) == []

    for text, direction in ((ARABIC.strip(), "rtl"), ("tiny", "ltr")):
        excerpt = page.locator(".example pre", has_text=text).first
        assert excerpt.evaluate("element => getComputedStyle(element).direction") == direction


def test_a_phase_keeps_its_label_on_a_narrow_screen(mixed, page):
    page.set_viewport_size({"width": 390, "height": 900})
    page.goto(f"file://{mixed.result.report}")
    cell = page.locator(".phases td").first
    assert "phase" in cell.evaluate("cell => getComputedStyle(cell, '::before').content")
