"""What all interventions share: where they act, how a value meets the activation, and how they are saved."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from interv.container import Container
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import parts
from interv.hooks.identity import ModelIdentity
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, checked_selector
from interv.tasks.format import PromptFormat


def _add_renorm(activation: Tensor, value: Tensor) -> Tensor:
    moved = activation + value
    norms = [torch.linalg.vector_norm(each, dim=-1, keepdim=True) for each in (activation, moved)]
    return moved * (norms[0] / norms[1].where(norms[1] > 0, 1))  # a sum of zero has no direction, and stays zero


def _turn(activation: Tensor, value: Tensor) -> Tensor:
    """The value is a step on the unit sphere, up to twice as long for an activation that points away from it."""
    against = (-nn.functional.cosine_similarity(activation, value, dim=-1)).clamp(min=0)[..., None]
    return _add_renorm(activation, (1 + against) * value * torch.linalg.vector_norm(activation, dim=-1, keepdim=True))


OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "replace": lambda activation, value: value.expand_as(activation).clone(),
    "rescale": torch.mul,
    "add_renorm": _add_renorm,
    "turn": _turn,
}

FILE = Container("intervention", version=1)


class Intervention(nn.Module):
    """An edit is *where* (`sites`, `at`), *which value* (`values`) and *how* (`operation`).

    A fitted one also knows its model (`identity`) and its prompts (`format`). Its `follow_up`, if it has one, is a
    second edit of the generated tokens that is applied and saved with it.
    """

    kind: ClassVar[str]  # its name in files

    def __init__(self, sites: Iterable[Site], *, at: Selector, operation: str, reads: Site | None = None) -> None:
        super().__init__()
        self.sites = tuple(sites)
        if not self.sites or not all(isinstance(site, Site) for site in self.sites):
            raise IntervError('An intervention needs at least one site, as in {iv.Site("resid", 3): vector}.')
        if operation not in OPERATIONS:
            raise IntervError(f"Unknown operation {operation!r}. Use one of: {', '.join(OPERATIONS)}.")
        if operation in ("add_renorm", "turn") and any(site.has_keys for site in self.sites):
            raise IntervError("Attention logits have no norm to keep, as some keys are masked. Use another operation.")
        self.at, self.operation, self.reads = checked_selector(at), operation, reads
        self.identity: ModelIdentity | None = None
        self.format: PromptFormat | None = None
        self.follow_up: Intervention | None = None

    def widths(self) -> list[tuple[Site, int]]:
        raise NotImplementedError

    def values(self, state: Tensor | None) -> Mapping[Site, Tensor]:
        raise NotImplementedError

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        """The inverse of `state_dict`."""
        raise NotImplementedError

    def combine(self, activation: Tensor, value: Tensor) -> Tensor:
        precise = torch.promote_types(activation.dtype, torch.float32)
        return self._operate(activation.to(precise), value.to(activation.device, precise)).to(activation.dtype)

    def _operate(self, activation: Tensor, value: Tensor) -> Tensor:
        return OPERATIONS[self.operation](activation, value)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state_dict().values())

    def save(self, path: str | os.PathLike[str], *, model: nn.Module | None = None) -> None:
        """Write a safetensors file. Give `model` to tie an edit that you built by hand to it."""
        for part in parts(self):
            if not type(part).__module__.startswith("interv."):
                raise IntervError(f"{type(part).__name__} cannot be saved: a file holds tensors, not code.")
        if not all(tensor.isfinite().all() for tensor in self.state_dict().values()):
            raise IntervError("This intervention's values are no longer finite. Train it again with smaller steps.")
        identity = self.identity if model is None else ModelIdentity.of(Anatomy(model))
        mask = {"mask": self.at} if isinstance(self.at, Tensor) else {}
        fields = {
            **self._description(),
            "follow_up": self.follow_up and self.follow_up._description(),
            "model": identity and asdict(identity),
            "prompt": self.format and asdict(self.format),
        }
        FILE.write(path, self.state_dict() | mask, fields)

    def _description(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "sites": [site.name for site in self.sites],
            "reads": self.reads and self.reads.name,
            "operation": self.operation,
            "at": "mask" if isinstance(self.at, Tensor) else self.at,
        }

    def _hold(self, name: str, tensor: Tensor) -> None:
        """Keep a tensor. One that requires gradients stays attached; any other is copied."""
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.isfinite().all():
            raise IntervError("An intervention's values must be finite floating-point torch tensors.")
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor if tensor.requires_grad else tensor.clone())

    def __repr__(self) -> str:
        at = "a mask" if isinstance(self.at, Tensor) else repr(self.at)
        reads = f", reads={self.reads.name}" if self.reads else ""
        then = f", follow_up={self.follow_up!r}" if self.follow_up else ""
        names = [site.name for site in self.sites]
        where = ", ".join(names if len(names) <= 8 else [*names[:3], f"and {len(names) - 3} more"])
        return f"{type(self).__name__}([{where}], at={at}, operation={self.operation!r}{reads}{then})"
