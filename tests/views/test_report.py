"""The HTML report, in a real browser."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from browsers import DESKTOP, chromium, hover_first_point, names, points, ticks, watched_page
from helpers import ROOT, made_up, needs, results_of, store, stored_search
from planted_pages import leaky_soak
from planted_timelines import store_watched

import benchbed
from benchbed.views.tables import results_table

HOSTILE = "<script>window.planted=1</script>"
REFERENCE = ROOT / "results/reference"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    with watched_page(browser, DESKTOP) as page:

        def visit(results, **options):
            page.goto(benchbed.report(results, "report.html", **options).resolve().as_uri())
            return page

        yield visit


def captions(page):
    return page.locator("figcaption").all_inner_texts()


def values(page, chart=0):
    """Each series's values, by its label."""
    sets = f"charts[{chart}].data.datasets"
    return dict(page.evaluate(f"{sets}.map(set => [set.label, set.data.map(p => p.value)])"))


def test_the_page_sorts_filters_and_keeps_names_as_text(visit):
    records = [
        made_up([0.0005], backend=HOSTILE),
        made_up([0.001]),
        made_up([0.02], backend="torch"),
    ]
    records.append(made_up(status="crashed", backend="jax"))
    records[-1].log = f"</pre>{HOSTILE}"
    page = visit(store("run", records), title=HOSTILE)
    assert page.inner_text("h1") == HOSTILE
    assert HOSTILE in hover_first_point(page)
    page.get_by_role("button", name="samples/s").click()
    assert names(page) == ["torch", "numpy", HOSTILE, "jax"]
    page.get_by_role("button", name="samples/s").click()
    assert names(page) == [HOSTILE, "numpy", "torch", "jax"]
    page.fill("#filter", "JAX crashed")
    assert names(page) == ["jax"]
    page.get_by_role("button", name="jax").click()
    assert f"</pre>{HOSTILE}" in page.inner_text("#evidence")
    assert page.evaluate("window.planted") is None


@pytest.mark.parametrize("run", ["default-cpu", "modes-cpu"])
def test_the_answer_comes_first_and_the_baseline_agrees_with_python(visit, run):
    page = visit(ROOT / "results/reference" / run)
    first_plot = page.locator("canvas").first.bounding_box()
    assert first_plot["y"] + first_plot["height"] < 768
    assert re.search(r"samples/s: [\d,]+ \((±[\d.]+%|[\d,]+ to [\d,]+)\)", hover_first_point(page))
    page.select_option("#baseline", label="weights = dense")
    shown = page.evaluate("data.rows.map(row => row.figures.speedup_low ?? NaN)")
    frame = benchbed.load(ROOT / "results/reference" / run, baseline={"weights": "dense"})
    assert shown == pytest.approx(list(frame.speedup_low), rel=1e-3, nan_ok=True)
    page.select_option("#axis-backend", label="jax")
    assert {name.split()[0] for name in names(page)} == {"jax"}
    page.set_viewport_size({"width": 390, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_a_filtered_frame_and_the_history_of_commits(visit):
    for index in range(3):
        store(f"runs/{index}", [made_up(), made_up(backend="jax")], commit=f"c{index}")
    frame = benchbed.load("runs")
    page = visit(frame[frame.backend == "jax"])
    assert page.inner_text("#count") == "3 of 3 cases"
    assert page.inner_text("figcaption") == "history over commits"
    assert page.evaluate("charts[0].scales.x.ticks.map(tick => tick.label)") == ["c0", "c1", "c2"]


def test_the_table_shows_the_figures_and_intervals_of_the_terminal(visit):
    page = visit(REFERENCE / "default-cpu")
    columns = results_table(results_of(REFERENCE / "default-cpu").rows, wide=True)
    titles = page.locator("#table th").all_inner_texts()
    for column, following in pairwise(columns):
        if column.title not in titles or not column.numbers:
            continue
        cells = column.cells
        if following.title == "95%":
            pairs = zip(cells, following.cells, strict=True)
            cells = [f"{value} ({ends})" if ends else value for value, ends in pairs]
        shown = page.locator(f"#table td:nth-child({titles.index(column.title) + 1})")
        assert [text.replace("×", "") for text in shown.all_inner_texts()] == cells
    assert {"samples/s", "speed-up", "allocated/step", "GC"} <= set(titles)


def test_a_soak_opens_on_host_and_device_memory_and_keeps_its_spikes(visit):
    page = visit(leaky_soak(Path("soak")))
    assert [text.split(":")[0] for text in captions(page)] == [
        "host memory (RSS)",
        "device memory in use",
    ]
    host = next(curve for name, curve in values(page).items() if "jax" in name)
    assert host[-1] > host[0] + 8 * 2**20
    host_ticks, device_ticks = ticks(page)
    assert host_ticks[-2:] == ["1,000 MiB", "1,050 MiB"]
    assert all(re.fullmatch(r"\d+ (bytes|MiB)", tick) for tick in device_ticks)
    assert "`" not in page.inner_text("#answers") + page.inner_text("#notes")
    assert page.locator("#answers code").count()

    page.select_option("#view", label="time a step over the run")
    blocks = benchbed.load_samples(REFERENCE / "soak-gpu")
    slowest = max(max(curve) for curve in values(page).values())
    assert slowest == pytest.approx((blocks.seconds / blocks.steps).max(), rel=1e-3)
    page.select_option("#view", label="loss over the run")
    assert all(curve[-1] < curve[0] for curve in values(page).values())


def test_each_point_shows_its_own_figures_to_the_mouse_and_to_the_keyboard(visit):
    page = visit(REFERENCE / "default-cpu")
    every = points(page)
    assert len(every) == 32
    for x, y, name in every:
        page.mouse.move(x, y)
        assert name in page.inner_text("#tooltip").split("\n")
    page.select_option("#axis-backend", label="numpy")
    assert page.inner_text("#tooltip") == ""

    page.mouse.move(0, 0)
    page.select_option("#axis-backend", label="all")
    page.focus("#theme")
    page.keyboard.press("Tab")
    for *_, name in every[:16]:
        assert page.inner_text("#tooltip").split("\n")[0] == name
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    assert page.inner_text("#evidence h2") == f"{name}: ok"


def test_the_view_is_in_the_url_and_survives_back(visit):
    def view():
        chosen = page.evaluate("[...document.querySelectorAll('select')].map(one => one.value)")
        return chosen, page.input_value("#filter"), page.inner_text("#table"), captions(page)

    page = visit(REFERENCE / "default-cpu")
    first = view()
    page.select_option("#baseline", label="backend = numpy")
    second = view()
    page.select_option("#axis-weights", label="sparse")
    page.get_by_role("button", name="speed-up").click()
    page.fill("#filter", "jax")
    last = view()
    assert first != second != last

    page.goto("data:text/html,elsewhere")
    page.go_back()
    assert view() == last
    page.reload()
    assert view() == last
    for expected in (None, second, first):
        page.go_back()
        page.evaluate("new Promise(requestAnimationFrame)")
        assert expected in (None, view())
    page.goto(page.url.split("#")[0] + "#view=nothing&axis-backend=<b>&sort=x")
    page.reload()
    assert view() == first


def test_a_sparse_sweep_opens_on_its_crossover_with_shared_axes(visit):
    page = visit(REFERENCE / "sparse-crossover-gpu")
    assert "faster than dense below a density of about" in page.inner_text("#answers")
    assert captions(page)[0].startswith("sparse speed ÷ dense speed")
    assert "1×" in ticks(page)[0]
    page.select_option("#view", label="samples/s")
    scales = page.evaluate("""() => charts.map(chart => {
        const {type, min, max} = Object.values(chart.scales).find(
            scale => scale.options.title.text === "samples/s");
        return `${type} ${min} ${max}`;
    })""")
    assert len(scales) > 1 == len(set(scales))


def test_a_series_keeps_its_colour_and_stays_hidden(visit):
    def colours():
        sets = "charts[0].data.datasets"
        return dict(page.evaluate(f"{sets}.map(set => [set.label, set.borderColor])"))

    records = [
        made_up(backend="torch", mode=mode, batch_size=size)
        for mode in ("eager", "compiled", "tuned")
        for size in (10, 20)
    ]
    page = visit(store("run", records))
    before = colours()
    assert len(set(before.values())) == 3
    page.fill("#filter", "tuned")
    assert list(colours().values()) == [before["tuned"]]
    page.fill("#filter", "")
    page.locator(".legend").get_by_role("button", name="eager").click()
    for view, size in (("time a step", "all"), ("memory over the run", "all"), ("samples/s", "20")):
        page.select_option("#view", label=view)
        page.select_option("#axis-batch_size", label=size)
        shown = {name.split()[-1] for *_, name in points(page)}
        assert {word for *_, name in points(page) for word in name.split()} >= {"compiled", "tuned"}
        assert not any("eager" in name for *_, name in points(page)), shown
        assert set(colours().values()) == set(before.values())
    page.get_by_role("button", name="Show hidden series").click()
    assert len(points(page)) == 3


def test_the_dark_theme(visit):
    def brightness(selector, name):
        colour = page.eval_on_selector(selector, f"one => getComputedStyle(one).{name}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    page = visit(store("run", [made_up()]))
    assert brightness("body", "backgroundColor") > 200 > 60 > brightness("body", "color")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.documentElement.dataset.theme === 'dark'")
    assert brightness("body", "backgroundColor") < 60 < 200 < brightness("body", "color")
    page.select_option("#theme", label="light")
    assert brightness("body", "backgroundColor") > 200


def test_a_long_table_with_failures_on_a_phone(visit):
    records = [made_up(batch_size=size) for size in range(1, 121)]
    records.insert(0, made_up(status="stalled", backend="jax"))
    records[0].stacks = "a frame\n" * 300
    page = visit(store("run", records))
    page.set_viewport_size({"width": 390, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert len(names(page)) == 100
    page.get_by_role("button", name="Show more rows").click()
    assert len(names(page)) == 121

    page.eval_on_selector(".scroll", "table => table.scrollLeft = 9999")
    assert page.eval_on_selector(".scroll", "table => table.scrollLeft") > 100
    name = page.locator("#table td button").first
    assert 0 < name.bounding_box()["x"] < 50
    assert name.evaluate("one => getComputedStyle(one).textDecorationLine") == "underline"
    for _ in range(2):
        name.click()
        assert 0 < page.locator("#evidence h2").bounding_box()["y"] < 100
        page.eval_on_selector("#evidence", "dialog => dialog.scrollTop = 9999")
        page.keyboard.press("Escape")


SLEEPER = """
import sys, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((3,), index / 64)

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))
while True:
    for rows in torch.utils.data.DataLoader(Rows(), 4):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
"""


@needs("torch")
def test_a_script_with_its_split_its_loss_and_its_verdict(visit):
    Path("train.py").write_text(SLEEPER)
    script = benchbed.script("python train.py {rate}", rate=["0.01", "0.1"])
    benchbed.run(script, baseline="rate=0.01", rounds=1, seconds=0.2, threads=1, out="run")
    page = visit("run")
    assert "trains differently" in page.inner_text("#answers")
    assert "Linear" in page.inner_text("#notes")
    assert captions(page) == ["speed-up"]
    assert "trains differently" in " ".join(map("".join, ticks(page)[0]))
    assert "different" in page.inner_text("#table")
    page.select_option("#view", label="where a step's time goes")
    split = values(page)
    assert max(split, key=lambda phase: split[phase][0]) == "loading"
    page.select_option("#view", label="loss over the run")
    assert len(values(page)) == 2


def test_ports_are_paired_across_backends(visit):
    records = [
        made_up([0.001, 0.0011], subject="in_torch", backend="torch"),
        made_up([0.002, 0.0021], subject="in_jax", backend="jax", own_axes=(("unroll", 2),)),
    ]
    page = visit(store("run", records))
    page.select_option("#baseline", label="subject = in_jax")
    expected = benchbed.load("run", baseline={"subject": "in_jax"}).speedup
    shown = page.evaluate("data.rows.map(row => row.figures.speedup)")
    assert shown == pytest.approx(list(expected))


def test_a_watched_run_opens_on_its_time_a_step_and_splits_its_wall_clock(visit):
    store_watched("run", lambda step: 0.03 if step > 2000 else 0.01, parts=lambda _: {"data": 0.1})
    page = visit("run")
    assert "Wall clock" in page.inner_text("#answers") and "from step 2,002" in page.content()
    (curve,) = values(page).values()
    assert (curve[0], curve[-1]) == pytest.approx((0.01, 0.03))
    page.select_option("#view", label="where the wall clock went")
    assert values(page)["waiting for data"] == pytest.approx([20 / 83], abs=1e-3)
    assert "benchbed watch -- bash train.sh" in page.inner_text("details")


def test_back_closes_the_details_and_closing_them_leaves_the_history_as_it_was(visit):
    page = visit(store("run", [made_up(), made_up(backend="jax")]))
    page.select_option("#axis-backend", label="jax")
    for close in (page.go_back, page.get_by_role("button", name="Close").click):
        page.locator("#table td button").click()
        close()
        page.wait_for_function("() => !byId('evidence').open && !history.state")
        assert names(page) == ["jax"]
    page.go_back()
    page.wait_for_function("() => byId('count').textContent === '2 of 2 cases'")


def test_the_down_arrow_stays_at_its_batch_size(visit):
    records = [made_up(backend=b, batch_size=size) for b in ("numpy", "jax") for size in (8, 64)]
    page = visit(store("run", records))
    page.locator("canvas").first.focus()
    for key in ("ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#tooltip").startswith("jax batch 64")


def test_a_search_is_plotted_by_its_levers_and_offers_its_baseline_once(visit):
    page = visit(stored_search())
    assert names(page) == ["levers none", "levers one-thread", "levers workers"]
    assert page.evaluate("axisAlong(data.rows)") is None
    assert page.locator("#baseline option").all_inner_texts().count("levers = none") == 1
    assert page.get_by_role("button", name="training, against levers = none").is_visible()
