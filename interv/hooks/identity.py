"""Telling one model from another, whatever its precision, device or folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy

SAMPLE_SIZE = 64
ROUNDING = 2**-7  # one unit in the last place of bfloat16


@dataclass(frozen=True)
class ModelIdentity:
    """A model's architecture and a few of its weights. The name is for messages and is not compared."""

    name: str
    model_type: str
    layers: int
    width: int
    weights: dict[str, list[float]] = field(repr=False)

    @classmethod
    def of(cls, anatomy: Anatomy) -> "ModelIdentity":
        # Every matrix of a block, since a fine-tune may change any one of them alone.
        weights = {f"last_block.{name}": each for name, each in anatomy.blocks[-1].named_parameters() if each.ndim == 2}
        weights["embedding"] = anatomy.stack.get_input_embeddings().weight
        config, samples = anatomy.model.config, sample_weights(weights)
        return cls(config.name_or_path, config.model_type, len(anatomy.blocks), anatomy.hidden_size, samples)

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed model'} ({self.model_type}, {self.layers} layers, width {self.width})"

    def require(self, anatomy: Anatomy) -> None:
        """Raise unless `anatomy` is this model."""
        other = ModelIdentity.of(anatomy)
        if (self.model_type, self.layers, self.width) != (other.model_type, other.layers, other.width):
            difference = "architecture"
        elif not same_weights(self.weights, other.weights):
            difference = "weights"
        else:
            return
        raise IntervError(
            f"This intervention is for another model: it was fitted on {self}, and {other} differs in its "
            f"{difference}. Use that model, or diagnose this one. To transfer it on purpose, load it with "
            "iv.load(path, any_model=True)."
        )


def sample_weights(weights: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Quantised and offloaded weights cannot be compared, and are left out."""
    return {
        name: _sample(weight.flatten(1))
        for name, weight in weights.items()
        if weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
    }


def same_weights(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> bool:
    return all(np.allclose(ours[name], theirs[name], rtol=ROUNDING, atol=1e-6) for name in ours.keys() & theirs.keys())


def _sample(weight: Tensor) -> list[float]:
    # The first rows only: adding tokens to a vocabulary does not make it another model.
    rows = weight.detach()[:SAMPLE_SIZE]
    steps = torch.arange(SAMPLE_SIZE, device=weight.device)
    return rows[steps % rows.shape[0], steps % rows.shape[1]].float().tolist()
