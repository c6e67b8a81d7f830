import numpy as np
import pytest

from bundle.code_group import CodeGroup
from site_adapter.features.groups import GroupMatrix, build_indicator_matrix
from site_adapter.graph.embedder import fit_embedder


def build_windows(count):
    """Give nodes 0 and 1 the same two groups in opposite orders, the last node none, and the others random groups."""
    nodes = np.arange(count - 1)
    groups = np.vstack([[0, 1], [1, 0], np.random.default_rng(0).integers(4, size=(count - 3, 2))])
    return [
        GroupMatrix([CodeGroup("drug", name) for name in "abcd"], build_indicator_matrix(nodes, window, (count, 4)))
        for window in groups.T
    ]


def test_only_the_temporal_embedder_distinguishes_orders():
    windows = build_windows(300)
    static, temporal = (fit_embedder(windows, kind) for kind in ("static", "temporal"))
    assert temporal.held_out_loss < temporal.trivial_loss
    assert (static.embed(windows)[0] == static.embed(windows)[1]).all()
    assert (temporal.embed(windows)[0] != temporal.embed(windows)[1]).any()
    assert not temporal.embed(windows)[-1].any()


@pytest.mark.parametrize(("count", "kind"), [(2_000, "static"), (2_001, "temporal")])
def test_auto_selects_the_lstm_from_2000_nodes(count, kind):
    assert fit_embedder(build_windows(count), "auto").kind == kind
