import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rademacher_torch.losses import ClippedCrossEntropy, ClippedSquaredError, MultiLabelError, Ramp, SoftError, ZeroOne

LOSSES = [ZeroOne(), SoftError(), Ramp(0.5), ClippedCrossEntropy(2.0)]


def test_against_their_definitions():
    logits, y = 2 * torch.randn(50, 4), torch.randint(4, (50,))
    margins = logits[range(50), y] - logits.scatter(1, y[:, None], -1e9).amax(1)
    expected = [
        (logits.argmax(1) != y).float(),
        1 - logits.softmax(1)[range(50), y],
        (1 - 2 * margins).clamp(0, 1),
        F.cross_entropy(logits, y, reduction="none").clamp_max(2) / 2,
    ]
    torch.testing.assert_close([loss(logits, y) for loss in LOSSES], expected)
    torch.testing.assert_close(SoftError(from_logits=False)(logits.softmax(1), y), expected[1])
    torch.testing.assert_close(
        ClippedSquaredError(2)(torch.tensor([[1.0], [5.0]]), torch.zeros(2)), torch.tensor([0.25, 1])
    )
    hot = torch.randint(2, (50, 4))
    torch.testing.assert_close(MultiLabelError()(logits, hot), (logits.sigmoid() - hot).abs().mean(1))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_every_form_of_binary_outputs_and_labels_agrees(loss):
    score, y = torch.randn(20), torch.randint(2, (20,))
    for outputs in (score, score[:, None], torch.stack([-score / 2, score / 2], 1), score.numpy()):
        forms = [
            y,
            y.float(),
            y.bool(),
            2 * y - 1,
            y[:, None],
            y.numpy(),
            *[F.one_hot(y)] * (outputs.shape[1:] == (2,)),
        ]
        for labels in forms:
            torch.testing.assert_close(loss(outputs, labels), loss(score, y))


@given(st.sampled_from(LOSSES), st.lists(st.floats(width=32), min_size=3, max_size=3))
def test_any_output_gives_a_loss_in_the_unit_interval(loss, row):
    assert 0 <= float(loss(torch.tensor([row]), torch.tensor([1]))) <= 1


def test_ties_and_nan_are_errors():
    assert ZeroOne()(torch.tensor([[1.0, 1.0, 0.0], [torch.nan, 0.0, 0.0]]), torch.tensor([0, 0])).tolist() == [1, 1]
