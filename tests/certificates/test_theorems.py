"""Each term of the norm bounds against an independent computation."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

from rademacher_torch.certificates import certify
from rademacher_torch.certificates.chain import Chain, Step
from rademacher_torch.certificates.network import Network, distances_to_centres, scale_grid
from rademacher_torch.certificates.pac_bayes import PacBayesMargin
from rademacher_torch.certificates.rademacher import RademacherMargin
from tests.certificates.problems import blobs, fit_least_squares, seeded_model, train, two_gaussians

GRID = 49


def augmented(layer):
    return torch.cat([layer.weight, layer.bias[:, None]], 1).detach().double()


def unit_inputs(x):
    return F.normalize(F.pad(x.double(), (0, 1), value=1.0))


def smallest_lead(scores, y):
    return scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -math.inf).amax(1)


def margins_of(linear, x, y):
    steps = (Step("matmul", linear.weight.T), Step("shift", linear.bias))
    network = Network(Chain(x.double(), steps))
    return network, network.margins(x.double(), linear(x).detach(), y)


def test_binary_rademacher_terms():
    x, y = two_gaussians(4000, 20, 2.0)
    model = fit_least_squares(nn.Linear(20, 1), x, y)
    bound = certify(model, (x, y), method="rademacher")
    radius, weights = bound.details["radius / margin"], F.normalize(augmented(model))[0]
    ramp = (1 - radius * (2 * y - 1) * (unit_inputs(x) @ weights)).clamp(0, 1).mean()
    confidence = math.sqrt(math.log(2 * GRID / 0.05) / 8000)
    assert list(bound.terms.values()) == pytest.approx(
        [float(ramp), 2 * radius / math.sqrt(4000), confidence], rel=1e-4
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_centring_pays_for_its_offsets_and_covers_the_simulated_complexity(classes):
    n = 6000
    x, y = blobs(n, classes=classes)
    x += 10  # like pixels, far from the origin
    model = nn.Linear(6, classes)
    model.load_state_dict({"weight": torch.eye(classes, 6), "bias": torch.zeros(classes)})
    bound = certify(model, (x, y), method="rademacher")
    assert "centred" in bound.theorem

    radius, weights = bound.details["radius / margin"], augmented(model) - augmented(model).mean(0)
    units = unit_inputs(x)
    lead = smallest_lead(units @ weights.T, y) / (math.sqrt(2) * weights.norm())
    assert bound.terms["ramp loss"] == pytest.approx(float((1 + 1 / 32 - radius * lead).clamp(0, 1).mean()), rel=1e-4)
    log_count = math.log(GRID) + classes * (classes - 1) * math.log(64 * radius + 2)
    assert bound.terms["confidence"] == pytest.approx(math.sqrt((log_count + math.log(4 / 0.05)) / (2 * n)))
    centred = units - torch.stack([units[y == k].mean(0) for k in range(classes)])[y]
    variance = centred.square().sum(1).mean() + classes / n + 4 * math.sqrt(math.log(4 / 0.05) / (2 * n))
    factor = 1 if classes == 2 else math.sqrt(2 * (classes - 1))
    assert bound.terms["2 x complexity"] == pytest.approx(2 * factor * radius * math.sqrt(variance / n))
    signs = 2.0 * torch.randint(2, (50, n), generator=torch.Generator().manual_seed(0)).double() - 1
    assert 2 * radius * (signs @ centred).norm(dim=1).mean() / n < bound.terms["2 x complexity"]


def test_the_variance_limit_covers_the_true_variance_with_few_examples_in_each_class():
    torch.manual_seed(0)
    model, y = nn.Linear(2000, 300), torch.arange(300)
    network, margins = margins_of(model, 100 * torch.randn(300, 2000), y)
    theorem = RademacherMargin(network)
    theorem.update(margins)
    assert theorem.variance_limit(0.05) > 0.9999  # the sample's own variance is 0


@pytest.mark.parametrize("classes", [2, 3])
def test_relu_network_terms(classes):
    x, y = blobs(4000, classes=classes)
    model, _ = seeded_model(lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, classes)))
    bound = certify(train(model, x, y, steps=20), (x, y))
    radius, hidden, last = bound.details["radius / margin"], augmented(model[0]), augmented(model[2])
    norm = (hidden.square().sum() + 1).sqrt() * (last - last.mean(0)).norm()
    lengths = (x.square().sum(1) + 1).sqrt()
    lead = smallest_lead(model(x).detach().double(), y) / (math.sqrt(2) * norm * lengths)
    golowich = (math.sqrt(4 * math.log(2)) + 1) * radius / math.sqrt(4000)
    expected = [
        float((1 - radius * lead).clamp(0, 1).mean()),
        2 * golowich * (1 if classes == 2 else math.sqrt(2) * classes),
        math.sqrt(math.log(GRID / 0.05) / 8000),
    ]
    assert list(bound.terms.values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_pac_bayes_terms_match_an_explicit_posterior(classes):
    x, y = blobs(400, classes=classes)
    model = train(seeded_model(lambda: nn.Linear(6, classes))[0], x, y)
    network, margins = margins_of(model, x, y)
    theorem = PacBayesMargin(network, margins)
    theorem.update(margins)
    bound = theorem.bound(0.05, None)

    # The posterior over all classes' weights: narrowed, except where every class moves alike.
    weights = F.normalize((augmented(model) - augmented(model).mean(0)).flatten(), dim=0)
    identity, contrasts = torch.eye(7 * classes).double(), torch.eye(classes).double() - 1 / classes
    posteriors = [
        MultivariateNormal(
            scale * weights,
            identity - torch.kron(contrasts, theorem.directions.T @ (1 - variances).diag() @ theorem.directions),
        )
        for scale, variances in zip(scale_grid()[:30], theorem.variances, strict=False)
    ]
    prior = MultivariateNormal(0 * weights, identity)
    (posterior,) = [q for q in posteriors if float(kl_divergence(q, prior)) == pytest.approx(bound.details["KL"])]
    drawn = posterior.sample((4000,)).view(-1, classes, 7)
    simulated = float(((unit_inputs(x) @ drawn.mT).argmax(-1) != y).double().mean())
    error, limit = bound.terms["2 x training error under noise"] / 2, bound.value / 2
    assert error == pytest.approx(simulated, rel=0.08 if classes == 2 else 0.2)
    assert error > 0.92 * simulated  # the union over rivals may only add
    kl = stats.entropy([error, 1 - error], [limit, 1 - limit])
    assert kl == pytest.approx((bound.details["KL"] + math.log(2 * 20 / 0.05)) / 400)


@pytest.mark.parametrize("n", range(1, 9))
def test_the_pac_bayes_constant_holds_for_tiny_samples(n):
    k = np.arange(n + 1)
    assert stats.binom.pmf(k, n, k / n).sum() <= 2 * math.sqrt(n)


def test_centres_are_at_their_distances_and_share_delta():
    weights, start = F.normalize(torch.tensor([[1.0, 2.0], [2.0, 1.0]]).double())
    distances, log_shares = distances_to_centres(float((weights - start).norm()))
    centres = F.pad(scale_grid(), (1, 0))[:, None] * start
    assert torch.allclose(distances, torch.cdist(scale_grid()[:, None] * weights, centres))
    assert float((-log_shares).exp().sum()) == pytest.approx(1)


def test_best_splits_delta_between_the_methods():
    x, y = two_gaussians(500, 3, 2.0)
    model = fit_least_squares(nn.Linear(3, 1), x, y)
    halves = [certify(model, (x, y), method=method, delta=0.05).value for method in ("rademacher", "pac_bayes")]
    best = certify(model, (x, y), delta=0.1)
    assert (best.value, best.delta) == (min(halves), 0.1)
