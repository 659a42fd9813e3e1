"""TTF (Liu et al., 2025): an encoder that is fine-tuned on the pool's own outputs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from interv.progress import Stages
from interv.theory.episode import MOST_OPTIONS
from retrieval.baselines.dense import TopK
from retrieval.baselines.plain import words
from retrieval.baselines.tuning import Tuning
from retrieval.encoder import Encoder
from retrieval.pool import Pool


class TTF(TopK):
    @torch.inference_mode(False)
    def __init__(
        self,
        pool: Pool,
        stages: Stages,
        encoder: Encoder,
        *,
        epochs: int = 3,
        rate: float = 5e-5,
        batch: int = 32,
        seed: int = 0,
        truncate: bool = False,
    ) -> None:
        self.encoder, self.truncate, tuning = encoder, truncate, Tuning(epochs, rate, batch, seed)
        self.check(pool)
        examples, student = pool.take(pool.by_length()).examples, encoder.trainable_copy()
        few, classes = len(pool.distinct("output")[0]) <= MOST_OPTIONS, dict[str, int]()
        targets = [
            [classes.setdefault(each, len(classes)) for each in ([example.output] if few else words(example.output))]
            for example in examples
        ]
        shapes = (len(classes), student.anatomy.hidden_size), (len(classes),)
        head = [torch.zeros(shape, device=student.anatomy.device, requires_grad=True) for shape in shapes]

        def loss(rows: np.ndarray) -> Tensor:
            logprobs = linear(student.with_gradients([examples[row].input for row in rows]), *head).log_softmax(dim=1)
            return -torch.stack([each[targets[row]].mean() for each, row in zip(logprobs, rows, strict=True)]).mean()

        tuning.run(student, np.arange(len(pool)), loss, stages, head)
        super().__init__(pool, stages, student, truncate=truncate)
