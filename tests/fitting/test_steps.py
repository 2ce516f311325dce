"""The parts of a step, against autograd and plain linear algebra."""

import pytest
import torch

from rademacher_torch.fitting.objectives import Labels, MarginObjective, Phase
from rademacher_torch.fitting.whitening import OutputWhitener, Whitener
from rademacher_torch.losses import ClippedCrossEntropy, Ramp, SoftError, ZeroOne
from tests.fitting.problems import random_signs

PHASE = Phase(0.4, torch.tensor([[0.0], [0.7]]), torch.tensor([[1.0], [3.0]]))


def assert_descends_the_surrogate(objective, outputs, targets, noise):
    leaf = outputs.clone().requires_grad_()
    objective.surrogate(leaf, targets, noise, PHASE).sum().backward()
    torch.testing.assert_close(objective.descent(outputs, targets, noise, PHASE), -leaf.grad)


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_the_descent_for_labels(columns):
    noise = torch.randint(columns, (2, 30)).double() if columns > 2 else random_signs(2, 30).double()
    assert_descends_the_surrogate(Labels(max(columns, 2)), torch.randn(2, 30, columns).double() + 1, None, noise)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (5,), (5, 1), (5, 3)])
@pytest.mark.parametrize("any_scale", [False, True])
@pytest.mark.parametrize("loss", [ZeroOne(), SoftError(), Ramp(2.0), ClippedCrossEntropy(3.0)], ids=str)
def test_the_descent_for_a_loss(loss, any_scale, shape):
    outputs = 4 * torch.randn(2, 30, *shape).double()
    labels = torch.randint(max((*shape, 2)), (30, *shape[1:]))
    labels[:3] = loss.ignore_index
    objective = MarginObjective(loss, any_scale)
    targets = objective.prepare(outputs[0], labels)
    assert_descends_the_surrogate(objective, outputs, targets, random_signs(2, 30).double())


def assert_inverts(preconditioner, covariance):
    """The inverse of the preconditioner is the identity plus a multiple of the covariance."""
    excess = preconditioner.inverse() - torch.eye(len(covariance))
    torch.testing.assert_close(excess / excess.trace(), covariance / covariance.trace(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("count", "width"), [(100, 10), (5, 10), (50, 500)])
def test_whitening_the_inputs(count, width):
    rows = torch.randn(count, width).double() * torch.logspace(-1, 1, width) + 3
    whitener = Whitener(rows[None], is_free=True, centred=True)
    identity = torch.eye(width).double()[None]
    assert_inverts(whitener.step_of_weights(whitener.whiten_gradient(identity))[0], rows.T.cov())


def test_whitening_the_outputs():
    gradient = torch.randn(6, 20).double()
    root = OutputWhitener().root(gradient[None])[0]
    assert_inverts(root.T @ root, gradient @ gradient.T)
    assert OutputWhitener().root(torch.zeros(1, 6, 20))[0].equal(torch.eye(6))
