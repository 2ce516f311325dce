import pytest
import torch

from rademacher_torch.linearized.axes import Axes, AxesSearch, Turn


def axes_of(gradients):
    search = AxesSearch(gradients[0], torch.Generator().manual_seed(0))
    for gradient in gradients[::2]:
        search.add(gradient)
    search.iterate()
    for gradient in gradients[1::2]:
        search.add(gradient)
    return Axes(tuple(map(Turn.towards, search.images)))


@pytest.mark.parametrize("shape", [(20, 30), (3, 50), (2, 2), (40, 1)])
@pytest.mark.parametrize("scale", [1.0, 1e-15, 0.0])
def test_axes_are_orthonormal_whatever_the_gradients(shape, scale):
    torch.manual_seed(0)
    axes = axes_of(scale * torch.randn(4, *shape))
    units = torch.eye(shape[0] * shape[1]).view(-1, *shape)
    turned = torch.stack([axes.coordinates_(unit.clone()).flatten() for unit in units])
    torch.testing.assert_close(turned @ turned.T, torch.eye(len(units)), atol=1e-5, rtol=0)


def test_the_first_coordinate_follows_the_largest_variance():
    torch.manual_seed(0)
    spike = torch.randn(20, 1) @ torch.randn(1, 30)
    axes = axes_of(torch.randn(8, 1, 1) * spike + 0.05 * torch.randn(8, 20, 30))
    assert axes.coordinates_(spike.clone())[0, 0].abs() > 0.99 * spike.norm()


def test_features_without_a_gradient_keep_their_own_coordinates():
    torch.manual_seed(0)
    gradients = torch.randn(8, 100, 4)
    gradients[:, 50:] = 0
    rare = torch.zeros(100, 4)
    rare[70] = 1
    assert axes_of(gradients).coordinates_(rare).any(1).nonzero().tolist() == [[70]]
