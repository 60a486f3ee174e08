"""The looks of Matplotlib's plots, and which of them a run saves."""

import matplotlib.pyplot as plt
import planted_pages
import pytest
from colour_vision import VISIONS, ciede2000, contrast, least_distance
from helpers import made_up, results_of, store

import benchbed
from benchbed import backends
from benchbed.spec import Framework
from benchbed.views import saved_plots
from benchbed.views.colours import BUILT_IN_LOOKS, PALETTE, backend_looks
from benchbed.views.levers import draw_levers
from benchbed.views.marks import GOES_ON

BACKGROUNDS = {"light": "#ffffff", "dark": "#14181d"}


@pytest.fixture(autouse=True)
def figures_closed():
    yield
    plt.close("all")


def arrowheads(ax):
    return [tuple(one.get_offsets()[0]) for one in ax.collections if one.get_gid() == GOES_ON]


def legend(figure):
    box = figure.legends[0] if figure.legends else figure.axes[0].get_legend()
    return [text.get_text().strip() for text in box.get_texts()]


def test_the_measure_of_distance_sees_a_pair_that_colour_blind_readers_confuse():
    assert ciede2000((50, 0, 0), (50, 0, 0)) == 0
    red_and_green = ["#D62728", "#2CA02C"]
    assert least_distance(red_and_green, "usual") > 60
    assert least_distance(red_and_green, "deuteranopia") < 10
    assert contrast("black", "white") == pytest.approx(21)


@pytest.mark.parametrize("vision", VISIONS)
@pytest.mark.parametrize("theme", BACKGROUNDS)
def test_the_colours_stand_apart_from_each_other_and_from_the_background(theme, vision):
    built_in = [getattr(look, theme) for look in BUILT_IN_LOOKS.values()]
    assert least_distance(built_in, vision) >= (30 if vision == "usual" else 20)
    colours = [getattr(look, theme) for look in PALETTE]
    assert least_distance(colours, vision) >= (20 if vision == "usual" else 13)
    assert min(contrast(colour, BACKGROUNDS[theme], vision) for colour in colours) >= 3


def test_each_backend_has_a_look_of_its_own():
    assert set(BUILT_IN_LOOKS) == set(backends.BUILT_IN)
    assert len({look.marker for look in PALETTE}) == len(PALETTE)
    looks = backend_looks(["torch", "jax", "Torch", *(f"build-{number}" for number in range(5))])
    assert len(set(looks.values())) == 8
    assert looks["torch"] == BUILT_IN_LOOKS["torch"]
    assert len(backend_looks(map(str, range(20)))) == 20


@pytest.mark.parametrize("own", ["#FFFF00", "#000020", "#AA4499"])
def test_a_plug_ins_colour_is_moved_only_as_far_as_contrast_needs(own, monkeypatch):
    plug_in = Framework(name="mine", adapter="mine:Backend", colour=own)
    monkeypatch.setattr(backends, "framework", lambda _: plug_in)
    look = backend_looks(["mine"])["mine"]
    for theme, background in BACKGROUNDS.items():
        assert contrast(getattr(look, theme), background) >= 3
        assert (getattr(look, theme) == own) == (contrast(own, background) >= 3)


def test_lone_points_differ_without_their_colours():
    records = [made_up(backend=b, mode=m) for b in BUILT_IN_LOOKS for m in ("eager", "tuned")]
    [ax] = benchbed.plot.throughput(benchbed.load(store("run", records))).axes
    assert len({(line.get_marker(), line.get_fillstyle()) for line in ax.lines}) == 10


def test_a_dark_style_gets_the_colours_for_a_dark_background():
    frame = benchbed.load(store("run", [made_up(backend="torch")]))
    with plt.style.context("dark_background"):
        [ax] = benchbed.plot.throughput(frame).axes
    assert ax.lines[0].get_color() == BUILT_IN_LOOKS["torch"].dark


def test_a_bar_that_is_cut_ends_in_an_arrowhead():
    frame = benchbed.load(planted_pages.wild("run"))
    figure = benchbed.plot.throughput(frame)
    value = frame.query("backend == 'jax'").samples_per_s.iloc[0]
    heights = sorted(y for x, y in arrowheads(figure.axes[0]) if x == 8)
    assert heights == pytest.approx([value / 3, value * 3])
    assert GOES_ON in legend(figure)
    assert GOES_ON not in legend(benchbed.plot.throughput(frame.query("backend == 'torch'")))


def test_the_plot_of_levers_marks_a_cut_bar_and_hatches_each_kind_of_try():
    usual = {"speedup": 2, "speedup_low": 1.9, "speedup_high": 2.1, "recommended": False}
    usual |= {"levers": "compile", "lines": "model.compile()", "status": "ok"}
    rows = [usual | {"training": one} for one in ("same", "different", "unknown", None)]
    rows.append(usual | {"training": "same", "recommended": True, "speedup_high": 40})
    figure = draw_levers(rows)
    assert arrowheads(figure.axes[0]) == [(6, 4)]
    assert len({bar.get_hatch() for bar in figure.axes[0].patches}) == 5
    assert legend(figure)[-3:] == ["training unknown", "training not checked", GOES_ON]


def test_a_run_saves_allocations_and_gc_even_where_nothing_was_collected():
    files = saved_plots.saved_plots(results_of(store("run", [made_up()])).rows)
    assert list(files) == ["throughput.png", "allocations.png", "gc.png"]
    assert all(content.startswith(b"\x89PNG") for content in files.values())
    assert len(set(files.values())) == 3


def test_a_run_saves_only_the_plots_that_it_has_figures_for(monkeypatch):
    def saved(path):
        return list(saved_plots.saved_plots(results_of(path).rows))

    monkeypatch.setattr(saved_plots, "png", lambda *_: b"")
    assert saved(store("failed", [made_up(status="crashed")])) == ["throughput.png"]
    uncounted = made_up([0.001])
    uncounted.rounds[0].usage.allocations = None
    assert saved(store("uncounted", [uncounted])) == ["throughput.png", "gc.png"]
    assert "loss.png" in saved(planted_pages.search("search"))


def test_allocations_are_plotted_where_no_batch_size_is_known():
    frame = benchbed.load(store("run", [made_up(), made_up(backend="jax")]))
    ax = benchbed.plot.allocations(frame.assign(batch_size=None)).axes[0]
    assert [line.get_ydata()[0] for line in ax.lines] == [2**20, 2**20]
    assert ax.get_xlabel() == "batch size not known"
