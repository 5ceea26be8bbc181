"""Matching hidden layers of the student with those of the teacher."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter

from hookfit import UsageError
from hookfit_distill.divergences import at_least_fp32
from hookfit_distill.positions import PositionWeights
from hookfit_distill.task import is_encoder_decoder


class Projection(LazyModuleMixin, nn.Module):
    """A linear map to the teacher's width, shaped by its first batch. Empty if widths are equal."""

    def __init__(self, seed: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.seed = seed
        self.weight = UninitializedParameter()
        self.bias = UninitializedParameter()
        self.to(dtype)

    def initialize_parameters(self, features: Tensor, width: int) -> None:
        if not self.has_uninitialized_params():
            return
        own = features.shape[-1]
        shape = (0, 0) if own == width else (width, own)
        # A private generator gives every process the same values, and draws none of the run's.
        generator = torch.Generator().manual_seed(self.seed)
        start = (torch.rand(shape, generator=generator, device="cpu") * 2 - 1) / own**0.5
        self.weight.materialize(shape)
        self.bias.materialize(shape[:1])
        with torch.no_grad():
            self.weight.copy_(start)
            self.bias.zero_()

    def forward(self, features: Tensor, width: int) -> Tensor:
        own = features.shape[-1]
        if self.weight.shape != ((0, 0) if own == width else (width, own)):
            raise UsageError(
                f"A pair of features= has the widths {own} and {width}, which are not those that "
                "its projection was made for. Match layers whose widths stay the same, and "
                "resume with the same features=."
            )
        if own == width:
            return features
        return F.linear(features.to(self.weight.dtype), self.weight, self.bias)


class Features:
    """The feature part of the loss: the mean over pairs of layers of their squared error."""

    def __init__(self, pairs: Mapping[str, str], student: nn.Module) -> None:
        self._pairs = list(pairs.items())
        double = any(parameter.dtype == torch.float64 for parameter in student.parameters())
        dtype = torch.float64 if double else torch.float32
        self.projections = nn.ModuleList(Projection(seed, dtype) for seed in range(len(pairs)))
        # An encoder's positions are not the targets', even if their numbers happen to be equal.
        encoder_decoder = is_encoder_decoder(student)
        self._in_encoder = [encoder_decoder and "encoder" in name.split(".") for name in pairs]

    def loss(
        self,
        students: Sequence[Tensor],
        teachers: Sequence[Tensor],
        weights: PositionWeights,
        masks: tuple[Tensor | None, Tensor | None],
        class_dim: int | None,
    ) -> Tensor:
        """`masks` are the attention masks of the input and of the prediction."""
        parts = []
        for index, (student, teacher) in enumerate(zip(students, teachers, strict=True)):
            dim = self._width_dim(index, student.shape, teacher.shape, class_dim)
            student, teacher = student.movedim(dim, -1), teacher.movedim(dim, -1)
            in_encoder = self._in_encoder[index]
            shares = weights.shares(
                student.shape[:-1], masks[not in_encoder], aligned=not in_encoder
            )
            counted = (shares != 0).unsqueeze(-1)
            projected = self.projections[index](student.where(counted, 0), teacher.shape[-1])
            errors = at_least_fp32(projected) - at_least_fp32(teacher).where(counted, 0)
            parts.append((errors.square().mean(-1) * shares).sum())
        return torch.stack(parts).mean()

    def _width_dim(
        self, index: int, student: torch.Size, teacher: torch.Size, class_dim: int | None
    ) -> int:
        last = len(student) - 1
        if student == teacher:
            return last if last == 2 and class_dim != 1 else 1
        for dim in (1, last) if len(student) == len(teacher) else ():
            if student[:dim] + student[dim + 1 :] == teacher[:dim] + teacher[dim + 1 :]:
                return dim
        ours, theirs = self._pairs[index]
        raise UsageError(
            f"features= matches {ours!r}, shaped {tuple(student)}, with {theirs!r}, shaped "
            f"{tuple(teacher)}. Only their width may differ, in dimension 1 or the last. "
            "Choose layers of the same length or resolution."
        )
