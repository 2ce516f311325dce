import itertools
import math

import pytest
import torch

from rademacher_torch.certificates.coding import RoundedChange, decode, encode


@pytest.mark.parametrize("density", [0.0, 0.01, 0.3, 0.6, 1.0])
@pytest.mark.parametrize("largest", [1, 5, 10**6])
def test_decoding_returns_the_changes_and_stops_at_the_end_of_the_message(density, largest):
    torch.manual_seed(0)
    shapes = {str(shape): torch.Size(shape) for shape in [(), (0,), (1,), (37,), (20, 31), (4, 3, 3, 3), (3, 0)]}
    changes = {}
    for index, (name, shape) in enumerate(shapes.items()):
        levels = torch.randint(-largest, largest + 1, shape) * (torch.rand(shape) < density)
        changes[name] = RoundedChange(levels, 300 * index - 1024)
    changes["(20, 31)"].levels[5:] = 0
    changes["(20, 31)"].levels[:, ::2] = 0

    bits = iter(encode(changes, shapes) + "1101")
    decoded = decode(bits, shapes)

    assert "".join(bits) == "1101"
    assert decoded.keys() == {name for name, change in changes.items() if change.levels.any()}
    for name, change in decoded.items():
        assert change.exponent == changes[name].exponent
        assert torch.equal(change.levels, changes[name].levels)


def test_no_message_begins_another():
    shapes = {"weight": torch.Size((2, 2))}
    tensors = (torch.tensor(levels).view(2, 2) for levels in itertools.product((-2, -1, 0, 1, 4), repeat=4))
    messages = sorted(encode({"weight": RoundedChange(levels, 0)}, shapes) for levels in tensors)
    assert set("".join(messages)) == {"0", "1"}
    assert not any(later.startswith(earlier) for earlier, later in itertools.pairwise(messages))


def test_sparse_signs_cost_little_more_than_their_entropy():
    torch.manual_seed(0)
    levels = torch.zeros(20_000, dtype=torch.long)
    levels[torch.randperm(20_000)[:500]] = 2 * torch.randint(2, (500,)) - 1
    entropy = math.log2(math.comb(20_000, 500)) + 500
    assert entropy < len(encode({"w": RoundedChange(levels, 0)}, {"w": levels.shape})) < 1.03 * entropy


def test_a_truncated_message_is_refused():
    shapes = {"w": torch.Size((3,))}
    message = encode({"w": RoundedChange(torch.tensor([1, 0, -7]), 3)}, shapes)
    with pytest.raises(ValueError, match="ends in the middle"):
        decode(iter(message[:-1]), shapes)
