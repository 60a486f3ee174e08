"""How the page reads and responds, on a desktop and on a phone. The tests share tabs and pages."""

import re

import planted_pages
import pytest
from browsers import DESKTOP, PHONE, chromium, hover_first_point, names, points, ticks, watched_page
from colour_vision import VISIONS, contrast, least_distance
from helpers import ROOT
from planted_pages import BEST, CODE, HOSTILE

import benchbed

# The corners of every line that is stroked on a plot, and every text that is written on one.
SPY_ON_DRAWING = """() => {
    const context = charts[0].ctx, drawn = {strokes: [], texts: []};
    let corners = [];
    function spy(name, note) {
        const real = CanvasRenderingContext2D.prototype[name];
        context[name] = (...given) => { note(...given); real.apply(context, given); };
    }
    spy("beginPath", () => corners = []);
    spy("lineTo", (x, y) => corners.push([x, y]));
    spy("stroke", () => drawn.strokes.push({corners, width: context.lineWidth}));
    spy("fillText", (text, x) => {
        const box = context.measureText(text), shift = context.getTransform().e / devicePixelRatio;
        drawn.texts.push({text, left: shift + x - box.actualBoundingBoxLeft});
    });
    charts[0].draw();
    return drawn;
}"""


@pytest.fixture(scope="module")
def tabs():
    with (
        chromium() as browser,
        watched_page(browser, DESKTOP) as desktop,
        watched_page(browser, PHONE) as phone,
    ):
        yield {"desktop": desktop, "phone": phone}


@pytest.fixture(scope="module")
def visit(tabs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")

    def visit(run, choices="", on="desktop"):
        """`run` names a function of planted_pages, or a reference run."""
        file = folder / f"{run}.html"
        if not file.exists():
            make = getattr(planted_pages, run, None)
            benchbed.report(make(folder / run) if make else ROOT / "results/reference" / run, file)
        page = tabs[on]
        page.goto("about:blank")  # or a change after the "#" would not load the page afresh
        page.goto(file.as_uri() + choices)
        return page

    return visit


def scroll_to_first_plot(page, edge="center"):
    page.evaluate(f"charts[0].canvas.scrollIntoView({{block: '{edge}'}})")


def legend(page):
    return page.locator(".legend button").all_inner_texts()


def test_a_tap_shows_the_figures_and_a_second_tap_the_checks(visit):
    page = visit("wild", on="phone")
    assert "Tap a point" in page.inner_text("body")
    assert "Hover" not in page.inner_text("body")
    scroll_to_first_plot(page)
    first, second, *_ = points(page)
    for x, y, name in (second, first):
        page.touchscreen.tap(x, y + 15)  # a finger is less exact than a mouse
        assert page.inner_text("#tooltip").startswith(f"{name}\nsamples/s: ")
        assert not page.is_visible("#evidence")
    page.touchscreen.tap(x, y + 15)
    assert page.inner_text("#evidence h2") == f"{name}: ok"


def test_a_tap_elsewhere_hides_the_figures(visit):
    page = visit("wild", on="phone")
    scroll_to_first_plot(page)
    page.touchscreen.tap(*points(page)[0][:2])
    assert page.inner_text("#tooltip")
    page.tap("#plot-note")
    assert not page.inner_text("#tooltip")


def test_closing_the_details_of_a_fresh_page_keeps_the_rows_and_the_focus(visit):
    page = visit("crowded")
    page.click("#more-plots")
    page.click("#more-rows")
    last = page.locator("#table td button").last
    last.click()
    page.keyboard.press("Escape")
    page.wait_for_function("() => !location.href.includes('#')")
    page.evaluate("new Promise(requestAnimationFrame)")
    assert (len(names(page)), page.locator("figure").count()) == (105, 7)
    assert last.evaluate("one => one === document.activeElement")


def test_sorting_and_hiding_keep_what_show_more_added(visit):
    page = visit("crowded")
    page.click("#more-rows")
    assert page.evaluate("document.activeElement.closest('tr').sectionRowIndex") == 100
    page.click("#more-plots")
    page.locator(".legend button").last.click()
    assert page.locator(".legend button").last.evaluate("one => one === document.activeElement")
    page.locator("#table th button").first.click()
    assert (len(names(page)), page.locator("figure").count()) == (105, 7)


def test_serious_findings_come_first_and_only_once(visit):
    page = visit("sick")
    first = page.locator("#answers dd").first.inner_text()
    assert first.startswith("stale-gradients: ")
    assert f"the gradients of {HOSTILE} are never cleared. Call the optimiser's" in first
    assert first.endswith("One other case has this too: see the table.")
    assert "stale-gradients" not in page.inner_text("#notes")
    assert page.evaluate("window.planted") is None

    page = visit("leaky_soak")
    assert re.match("memory-growth: .* grows by", page.locator("#answers dd").first.inner_text())
    assert "Problems" not in visit("wild").inner_text("#answers")


@pytest.mark.parametrize(
    ("choices", "cut_ends"),
    [("", 4), ("#axis-batch_size=8", 2), ("#axis-backend=torch", 0)],
    ids=["lines", "a list", "narrow intervals"],
)
def test_a_bar_that_is_cut_ends_in_an_arrowhead(visit, choices, cut_ends):
    page = visit("wild", choices)
    strokes = page.evaluate(SPY_ON_DRAWING)["strokes"]
    bar_ends = [corner for one in strokes if one["width"] == 4 for corner in one["corners"]]
    tips = [one["corners"][1] for one in strokes if one["width"] == 2 and len(one["corners"]) == 3]
    assert len(tips) == cut_ends
    assert all(tip in bar_ends for tip in tips)
    assert ("arrowhead" in page.inner_text("#plot-note")) == bool(cut_ends)


def test_the_legend_names_the_case_that_was_hidden_in_the_loss_plot(visit):
    page = visit("sick", "#view=loss")
    page.locator(".legend").get_by_role("button", name="batch 16").click()
    page.select_option("#view", label="samples/s")
    assert [name for *_, name in points(page)] == ["batch 8", "batch 32"]
    assert legend(page) == ["all cases (hidden: batch 16)"]
    page.click(".legend button")
    assert len(points(page)) == 3


def test_hiding_a_series_hides_the_same_cases_from_whichever_panel(visit):
    hidden = []
    for panel in (0, 1):
        page = visit("default-cpu")
        page.locator(".legend").nth(panel).get_by_role("button", name="jax").click()
        hidden.append(page.evaluate("data.rows.filter(isHidden).map(row => row.name)"))
    assert hidden[0] == hidden[1]
    page.select_option("#axis-batch_size", label="100")
    assert ["jax (hidden)"] in ticks(page)[0]


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_the_code_of_a_search_keeps_its_indentation_and_stays_text(visit, device):
    page = visit("search", on=device)
    assert page.inner_text("#answers").count("\n".join(CODE)) == 2
    assert page.evaluate("window.planted") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_the_recommended_try_is_named_in_full(visit, device):
    page = visit("search", on=device)
    texts = page.evaluate(SPY_ON_DRAWING)["texts"]
    assert f"levers {BEST} (recommended)" in "".join(one["text"] for one in texts)
    assert min(one["left"] for one in texts if "speed-up" not in one["text"]) >= 0


def test_the_names_are_wrapped_again_when_the_window_narrows(visit):
    page = visit("search")
    most_lines = "Math.max(...charts[0].scales.y.ticks.map(tick => tick.label.length))"
    before = page.evaluate(most_lines)
    try:
        page.set_viewport_size(PHONE["viewport"])
        page.wait_for_function(f"() => {most_lines} > {before}", timeout=5000)
    finally:
        page.set_viewport_size(DESKTOP["viewport"])


def test_every_baseline_of_a_search_keeps_every_try(visit):
    page = visit("search")
    for baseline in page.locator("#baseline option").all_inner_texts():
        page.select_option("#baseline", label=baseline)
        assert len(points(page)) == 5, baseline
    page.select_option("#baseline", label="levers = workers")
    speedup = page.evaluate("data.rows.find(row => row.isRecommended).figures.speedup")
    assert speedup == pytest.approx(1.5)


def test_the_plot_says_when_a_baseline_leaves_cases_out(visit):
    page = visit("wild", "#view=speedup&baseline=backend=torch")
    assert "2 cases cannot be compared with this baseline" in page.inner_text("#plot-note")


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_a_tooltip_stays_in_the_window_and_counts_the_cases_it_leaves_out(visit, device):
    page = visit("crowded", on=device)
    window = page.viewport_size
    for edge, place in (("end", 0), ("start", 2), ("end", 1)):
        scroll_to_first_plot(page, edge)
        x, y, _ = points(page)[place]
        (page.touchscreen.tap if device == "phone" else page.mouse.move)(x, y)
        box = page.locator("#tooltip").bounding_box()
        assert 0 <= box["x"] <= window["width"] - box["width"]
        assert 0 <= box["y"] <= window["height"] - box["height"]
        text = page.inner_text("#tooltip")
        others = re.search(r"(\w+) other cases? (is|are) here too", text)[1]
        assert text.count("samples/s: ") + int(others.replace("One", "1")) == 5


def test_a_tooltip_keeps_the_digits_that_tell_figures_apart(visit):
    page = visit("sick", "#view=memory&axis-batch_size=8")
    shown = []
    for x, y, _ in points(page):
        page.mouse.move(x, y)
        shown.append(page.inner_text("#tooltip").rpartition("(RSS): ")[2].split("\n")[0])
    assert shown == ["1,001 MiB", "1,002 MiB", "1,004 MiB"]
    page.select_option("#view", value="gc_share")
    assert ": 0.030%" in hover_first_point(page)
    shares = page.evaluate("[0, 0.123, 0.99996, 1].map(fineFormats.accuracy)")
    assert shares == ["0%", "12.30%", "99.9960%", "100%"]


def test_a_try_that_was_not_checked_is_never_called_unknown(visit):
    page = visit("search")
    for levers, word, other in (
        ("workers", "not checked", "unknown"),
        ("bfloat16", "unknown", "not checked"),
    ):
        name = f"levers {levers}"
        scroll_to_first_plot(page)
        place = next(point[:2] for point in points(page) if point[2] == name)
        page.mouse.move(*place)
        texts = [page.inner_text("#tooltip"), page.inner_text(f"tr:has-text('{name}')")]
        page.mouse.click(*place)
        texts.append(page.inner_text("#evidence"))
        assert all(word in text and other not in text for text in texts), texts
        page.keyboard.press("Escape")
        page.wait_for_function("() => !history.state")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_backends_differ_in_colour_and_in_marker(visit, theme):
    page = visit("crowded", f"#theme={theme}")
    looks = page.evaluate("""charts[0].data.datasets.map(
        set => [set.borderColor, `${set.pointStyle} ${set.pointRotation}`])""")
    colours, markers = zip(*looks, strict=True)
    assert len(set(markers)) == 5
    background = page.evaluate("themeColour('page')")
    for vision in VISIONS:
        assert least_distance(colours, vision) >= 20
        assert min(contrast(colour, background, vision) for colour in colours) >= 3


def test_a_note_counts_the_other_cases_as_the_table_does(visit):
    page = visit("search")
    assert page.inner_text("#table").count("gc-heavy") == 5
    assert "4 other cases have this too" in page.inner_text("#notes")
