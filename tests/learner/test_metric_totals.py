import pytest
import torch
from recorded_graphs import RecordedGraphs

from matinee.learner.metric_totals import MetricTotals


@pytest.fixture
def totals():
    return MetricTotals(torch.device("cpu"))


def test_a_metric_is_averaged_over_its_elements_and_over_the_updates_since_the_last_read(totals):
    totals.add({"loss": torch.tensor(1.0), "is_clipped": torch.tensor([True, False]), "size": 8})
    totals.add({"loss": torch.tensor(4.0), "is_clipped": torch.tensor([True, True]), "size": 2})
    assert totals.take_means() == {"loss": 2.5, "is_clipped": 0.75, "size": 5}
    assert totals.take_means() == {}


def test_a_metric_that_only_some_updates_return_is_averaged_over_those(totals):
    for metrics in [{"loss": 1.0}, {"loss": 2.0, "kl": 10.0}, {"loss": 6.0}, {"kl": 20.0}]:
        totals.add(metrics)
    assert [loss.item() for loss in totals.get_losses()] == [1 + 6, 2]
    assert totals.take_means() == {"loss": 3, "kl": 15}
    totals.add({"loss": 5.0})
    assert totals.take_means() == {"loss": 5}


def test_each_graph_replay_adds_to_the_means_also_after_a_read(totals):
    loss = torch.tensor(1.0)
    totals.add({"loss": loss})
    replay = RecordedGraphs().capture(lambda: totals.add({"loss": loss}))
    for values, expected in [((2, 6), (1 + 2 + 6) / 3), ((10, 20), 15)]:
        for value in values:
            loss.fill_(value)
            replay()
        assert totals.take_means() == {"loss": expected}
