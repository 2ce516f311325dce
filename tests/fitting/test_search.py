"""When the search stops, and what it then claims."""

import math

import torch
from torch import nn

from rademacher_torch import ModelClass
from rademacher_torch.fitting.search import Search
from rademacher_torch.fitting.start import SearchStart
from rademacher_torch.functional import rademacher_complexity
from tests.fitting.problems import problem_of, random_signs


def twins(count):
    """Each input comes twice with opposite signs, so that every function gains exactly nothing."""
    x, signs = torch.randn(count, 3), random_signs(1, count)
    return x.repeat(2, 1), torch.cat([signs, -signs], 1)


def finished_search(cls, x, signs):
    search = Search(SearchStart(problem_of(cls, x)), signs, seed=0)
    assert not search.exhausted
    search.run(math.inf)
    return search


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))  # 41 weights


def test_a_plateau_is_not_believed_with_more_free_weights_than_examples():
    search = finished_search(ModelClass(network()), *twins(20))
    assert (float(search.gains), search.converged, search.exhausted) == (0, False, True)
    # It stops where a believed plateau would.
    assert search.progress.cycle == finished_search(ModelClass(network()), *twins(21)).progress.cycle
    work = search.work
    search.run(math.inf)
    assert search.work == work


def test_a_plateau_is_believed_with_fewer_free_weights_or_in_a_ball():
    for cls, count in ((ModelClass(network()), 21), (ModelClass(network(), radius=1.0), 20)):
        search = finished_search(cls, *twins(count))
        assert (float(search.gains), search.converged, search.exhausted) == (0, True, False)


def test_no_more_work_is_spent_than_was_granted():
    network = nn.Sequential(nn.Linear(10, 40), nn.ReLU(), nn.Linear(40, 1))
    start, signs = SearchStart(problem_of(ModelClass(network), torch.randn(300, 10))), random_signs(1, 300)
    whole = Search(start, signs, seed=0)
    whole.run(math.inf)
    assert float(whole.gains) == 1
    for share in (0.3, 0.6, 0.9, 0.99):
        search = Search(start, signs, seed=0)
        search.run(share * whole.work)
        assert search.work <= share * whole.work


def test_a_class_that_interpolates_is_at_its_ceiling_or_unconverged():
    """With a kink at each point, this network takes any values on a line."""
    network = nn.Sequential(nn.Linear(1, 128), nn.ReLU(), nn.Linear(128, 1))
    estimate = rademacher_complexity(network, torch.linspace(-1, 1, 128)[:, None], signs=random_signs(1, 128))
    assert estimate.converged == (estimate.value >= 0.99)
