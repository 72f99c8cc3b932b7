"""The parts that figures share."""

import numpy as np
import pytest

from lofarfa.plots.figures import new_figure, save_figure
from lofarfa.plots.sky import Panel, azimuth_axes, shrink, sky_figure, sky_labels
from lofarfa.sky import frames


def test_sky_and_azimuth_plots_both_have_east_on_the_left():
    east = frames.enu_direction(90, 30)
    labels = sky_labels({"east": east}, 64)
    sky = sky_figure("", [Panel("", np.zeros((64, 64)), labels)], "").axes[0]
    polar = azimuth_axes(figure := new_figure(3, 3), 1, 1, 1)
    figure.canvas.draw()
    for axes, place in ((sky, labels["east"]), (polar, (np.pi / 2, 30))):
        x, y = axes.transAxes.inverted().transform(axes.transData.transform(place))
        assert x < 0.25
        assert y == pytest.approx(0.5, abs=0.02)


def test_a_peak_is_drawn_at_its_place_and_a_log_scale_has_decades():
    values = np.zeros((64, 64))
    values[48, 20] = 1
    figure = sky_figure("", [Panel("", values, stretch="log")], "Jy")
    figure.canvas.draw()
    picture = np.asarray(figure.canvas.buffer_rgba())[::-1]
    for place, colour in (((20, 48), (252, 255, 164)), ((20, 16), (0, 0, 4)), ((0, 0), (255, 255, 255))):
        x, y = figure.axes[0].transData.transform(place).astype(int)
        np.testing.assert_allclose(picture[y, x, :3], colour, atol=20)
    assert {"0", "0.01", "0.1"} <= {text.get_text() for text in figure.texts}


def test_shrinking_keeps_a_peak_of_one_pixel():
    values = np.zeros((1000, 1000))
    values[501, 3] = 7
    assert shrink(values, 200)[100, 0] == 7


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_any_text_and_an_empty_image_give_the_same_file_twice(tmp_path, suffix, start):
    panel = Panel(r"$\frac{$", np.full((16, 16), np.nan), {"$_$": (3, 3)}, stretch="log")
    for name in "ab":
        save_figure(sky_figure(r"$\nonsense$", [panel], "Jy"), tmp_path / f"{name}.{suffix}")
    first, second = (path.read_bytes() for path in tmp_path.iterdir())
    assert first.startswith(start)
    assert first == second
