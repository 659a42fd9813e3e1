"""Fine-tuning a copy of an encoder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from interv.errors import IntervError
from interv.progress import Stages
from retrieval.encoder import Encoder
from retrieval.retriever import whole

_HEAD_RATE = 10  # times the encoder's, since a head starts from nothing


@dataclass(frozen=True)
class Tuning:
    epochs: int
    rate: float
    batch: int
    seed: int

    def __post_init__(self) -> None:
        for name in ("epochs", "batch", "seed"):
            whole(name, getattr(self, name), least=int(name != "seed"))
        if not isinstance(self.rate, int | float) or not 0 < self.rate < math.inf:
            raise IntervError(f"rate is a number above 0, such as 1e-5; got {self.rate!r}.")

    def run(
        self,
        encoder: Encoder,
        items: np.ndarray,
        loss: Callable[[np.ndarray], Tensor],
        stages: Stages,
        head: Sequence[Tensor] = (),
    ) -> None:
        """Lower the loss on shuffled batches of the items, by changing the encoder in place."""
        own = list(encoder.model.parameters())
        groups: list[dict[str, Any]] = [{"params": own}, {"params": head, "lr": _HEAD_RATE * self.rate}]
        optimiser, random = torch.optim.AdamW(groups, lr=self.rate), np.random.default_rng(self.seed)
        starts = range(0, len(items), self.batch)
        steps = self.epochs * len(starts)
        schedule = get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
        with stages.stage(f"Training for {steps:,} steps"), torch.enable_grad():
            for epoch in range(self.epochs):
                order = random.permutation(items)
                for start in starts:
                    loss(order[start : start + self.batch]).backward()
                    if not torch.nn.utils.clip_grad_norm_([*own, *head], 1).isfinite():
                        raise IntervError(f"Training diverges at a rate of {self.rate:g}. Use a lower one.")
                    optimiser.step()
                    optimiser.zero_grad()
                    schedule.step()
                    stages.advance((epoch + start / len(items)) / self.epochs)
