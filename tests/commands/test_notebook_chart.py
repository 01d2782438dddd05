import math
from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from trialwatch._commands.notebook_chart import PLOT_HEIGHT, PLOT_WIDTH, Line, Stroke, chart_svg


def line(values):
    return Line("a", list(enumerate(values)), Stroke("red", width=1))


def drawn(svg):
    """The points of each line, back to front."""
    polylines = ElementTree.fromstring(svg).findall(".//{*}polyline")
    return [[tuple(map(float, xy.split(","))) for xy in p.get("points").split()] for p in polylines]


@given(st.lists(st.floats(), max_size=4), st.lists(st.floats(), max_size=4))
@example([5e-324, 1e300], [-1.0])
@example([0.0, 5e-324], [1e300])
@example([1.0, 1.0 + 1e-15], [math.nan])
def test_any_leaders_curve_lies_inside_the_plot(leader, other):
    svg = chart_svg([line([*leader, 1e-310])], [line(other)], "epoch", "loss")
    *others, points = drawn(svg)
    assert all(0 <= x <= PLOT_WIDTH and 0 <= y <= PLOT_HEIGHT for x, y in points)
    assert all(math.isfinite(y) for points in others for _, y in points)


def test_a_diverging_trial_does_not_press_the_leader_flat():
    _, leader = drawn(chart_svg([line([2.0, 1.0])], [line([2.0, 1e9])], "epoch", "loss"))
    assert leader[1][1] - leader[0][1] > 0.9 * PLOT_HEIGHT


def test_with_no_finite_value_there_is_no_chart():
    assert chart_svg([line([math.nan])], [line([])], "epoch", "loss") == ""
