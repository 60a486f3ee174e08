"""The parts of the page that lean most on the browser, in a second engine."""

import planted_pages
import pytest
from browsers import POINTS
from firefox import FIREFOX, firefox
from helpers import eventually

import benchbed

pytestmark = pytest.mark.skipif(not FIREFOX, reason="Firefox is not on the PATH")
ESCAPE = "\ue00c"  # WebDriver's code for the key


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as started:
        yield started


def visit(browser, make_run):
    """Gives the points of the plots, with the first plot at the foot of the window."""
    browser.send("Navigate", url=benchbed.report(make_run("run"), "page.html").resolve().as_uri())
    browser.evaluate("charts[0].canvas.scrollIntoView({block: 'end'})")
    return browser.evaluate(POINTS)


def test_the_tooltip_and_the_details_with_a_mouse(browser):
    x, y, name = visit(browser, planted_pages.crowded)[0]
    browser.point_at(x, y)
    assert name in browser.evaluate("byId('tooltip').innerText")
    box = browser.evaluate("byId('tooltip').getBoundingClientRect().toJSON()")
    assert 0 <= box["top"] < box["bottom"] <= browser.evaluate("innerHeight")

    browser.evaluate("byId('more-rows').click()")
    browser.evaluate("document.activeElement.click()")
    assert browser.evaluate("byId('evidence').open")
    browser.press(ESCAPE)
    assert eventually(lambda: "#" not in browser.evaluate("location.href"), 10)
    assert browser.evaluate("document.activeElement.closest('tr').sectionRowIndex") == 100


def test_a_search_with_a_finger(browser):
    x, y, name = visit(browser, planted_pages.search)[0]
    assert "\n".join(planted_pages.CODE) in browser.evaluate("byId('answers').innerText")
    browser.point_at(x, y, "touch", presses=True)
    assert eventually(lambda: name in browser.evaluate("byId('tooltip').innerText"), 10)
    assert not browser.evaluate("byId('evidence').open")
    browser.point_at(x, y, "touch", presses=True)
    assert eventually(lambda: browser.evaluate("byId('evidence').open"), 10)
