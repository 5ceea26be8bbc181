import pytest
import torch
import torch.nn.functional as F

from hookfit import UsageError, accuracy, evaluate

labels = torch.tensor([[0, 1, 2, -100], [1, 1, 0, 0]])
scores = F.one_hot(torch.tensor([[0, 1, 0, 0], [1, 2, 0, 2]]), 3).float()


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        (scores[1], labels[1], 2 / 4),
        (scores, labels, 4 / 7),
        (scores.transpose(1, 2), labels, 4 / 7),
        (scores.argmax(-1), labels, 4 / 7),
        (scores[1], F.one_hot(labels[1], 3) * 0.7 + 0.1, 2 / 4),
        (torch.tensor([2.0, -1.0, 0.3]), torch.tensor([1.0, 0.0, 0.0]), 2 / 3),
        (torch.tensor([[2.0], [-1.0], [0.3]]), torch.tensor([1, 0, 0]), 2 / 3),
        (torch.tensor([[0.0, 1.0, 0.0]]), torch.tensor([1]), 1),
        (scores[0], torch.full((4,), -100), 0),
    ],
)
def test_accuracy(prediction, target, expected):
    assert accuracy(prediction, target).item() == pytest.approx(expected)


def test_accuracy_does_not_guess_between_two_class_dimensions():
    square, target = scores[:, :3], labels[:, :3]
    with pytest.raises(UsageError, match="class_dim"):
        accuracy(square, target)
    assert accuracy(square, target, class_dim=-1).item() == pytest.approx(4 / 6)


@pytest.mark.parametrize("rows", [[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [0, 0, 1]]])
@pytest.mark.parametrize(
    ("loss", "no"), [(torch.nn.BCEWithLogitsLoss(), -0.3), (F.binary_cross_entropy, 0.3)]
)
def test_a_binary_loss_makes_accuracy_binary(rows, loss, no):
    target = torch.tensor(rows).float()
    prediction = torch.where(target > 0, 0.9, no)
    prediction[1, 1] = 0.6
    options = {"loss": loss, "metrics": {"acc": accuracy}, "progress": False}
    assert evaluate(torch.nn.Identity(), [(prediction, target)], **options)["acc"] == 5 / 6


def test_accuracy_is_over_targets_whatever_the_weight():
    data = [(scores[0], labels[0]), (scores[1], labels[1])]
    options = {"weight": lambda batch: 1, "metrics": {"acc": accuracy}, "progress": False}
    assert evaluate(torch.nn.Identity(), data, **options)["acc"] == 4 / 7
