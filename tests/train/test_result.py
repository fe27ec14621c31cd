import pytest
from matplotlib import pyplot

import jaxdata as jd

HISTORY = [
    {"step": 10, "loss": 2.0, "<b>$_$": 0.25},
    {"step": 2000, "loss": 1.0, "<b>$_$": 0.5, "val_loss": 1.5},
]
RESULT = jd.Result(HISTORY, 2000, None, 12345.6, 0.031)


def test_the_repr_is_one_line_of_the_last_metrics():
    assert repr(RESULT) == (
        "Result(step 2,000, loss 1, <b>$_$ 0.5, val_loss 1.5; 12,346 examples/s, input wait 3%)"
    )


def test_html_escapes_metric_names():
    page = RESULT._repr_html_()
    assert "<th>&lt;b&gt;$_$</th>" in page
    assert "<td>10</td><td>2</td><td>0.25</td><td></td>" in "".join(page.split())


def test_the_plot_pairs_training_and_validation():
    figure = RESULT.plot()
    figure.canvas.draw()
    assert [axes.get_title() for axes in figure.axes] == ["loss", "<b>$_$"]
    curves = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert curves == {"training": [[10, 2], [2000, 1]], "validation": [[2000, 1.5]]}
    pyplot.close(figure)


def test_an_empty_result_prints_but_does_not_plot():
    empty = jd.Result([], 0, None, 0.0, 0.0)
    assert "step 0" in repr(empty)
    assert "step 0" in empty._repr_html_()
    with pytest.raises(ValueError, match="nothing to plot"):
        empty.plot()
