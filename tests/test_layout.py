"""The layout of the report's figures."""

from itertools import combinations

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from ppfusion.report import plotting


@pytest.mark.parametrize(("scale", "rotation"), [(1, 0), (-4e5, 90), (3e-9, 30)])
def test_labels_stay_inside_the_figure_and_apart(scale, rotation):
    with mpl.rc_context(plotting.STYLE):
        figure, axes = plotting.create_axes_grid(3, 2, 0.5)
        for ax in axes:
            ax.plot([0, 4000], scale * np.array([0, 1]), label="curve")
            ax.set(xlabel="wavenumber", ylabel="weight")
            ax.margins(x=0.01)
        axes[0].set_title("source 0", loc="left")
        axes[0].set_xticks([1000, 3000], ["first sample", "second sample"], rotation=rotation)
        legend = figure.legend(loc="upper center", ncols=4)
        FigureCanvasAgg(figure).draw()
        boxes = [artist.get_tightbbox() for artist in (*axes, legend)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
