"""A frozen model that turns texts, and perhaps images, into features."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image

from interv.engine.batching import Budget
from interv.engine.kernels import fast_linear
from interv.engine.loading import load_model
from interv.engine.pooling import mean_states, pooled
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy, unwrapped
from interv.hooks.blocks import undisturbed
from interv.hooks.identity import same_weights, sample_weights
from interv.hooks.layouts import is_dual_encoder
from interv.tasks.example import Example
from interv.tasks.images import content_key, open_image
from retrieval.memo import Memo
from retrieval.pool import Pool, digest

TEXT_ENCODER, IMAGE_ENCODER = "google-bert/bert-base-uncased", "google/siglip-base-patch16-224"
_PROBE = "Is Zoë's 12.5% Tokenizer the SAME (or not)?"
_DRIFT = 0.1  # of a state's length, which another precision or device stays within
_IMAGE_TOKENS = 256  # about what a picture costs, to count it against the token budget
_AT_ONCE = 256  # texts in a call of the tokenizer, whose results take far more memory than the ids


@dataclass(frozen=True)
class EncoderIdentity:
    """What an encoder's features depend on. The name says where to load it from, and is not compared."""

    name: str
    architecture: list[Any]
    tokens: list[int] = field(repr=False)  # of one sentence
    state: list[float] = field(repr=False)  # its last layer's mean, which shows weights that cannot be sampled
    pixels: list[float] = field(repr=False)  # of one picture
    weights: dict[str, list[float]] = field(repr=False)  # samples of every matrix

    def require(self, other: "EncoderIdentity") -> None:
        for part, same in self._agreement(other):
            if not same:
                raise IntervError(
                    f"This index was built with {self.name or 'another encoder'}, and {other.name or 'this one'} "
                    f"differs in its {part}. Use that encoder, or build the index again."
                )

    def _agreement(self, other: "EncoderIdentity") -> Iterator[tuple[str, bool]]:
        yield "architecture", self.architecture == other.architecture
        yield "tokenizer", self.tokens == other.tokens
        yield "image processor", len(self.pixels) == len(other.pixels)
        yield "image processor", np.allclose(self.pixels, other.pixels, atol=0.02)
        yield "quantisation or adapters", len(self.weights) == len(other.weights)
        yield "weights", same_weights(self.weights, other.weights)
        yield "weights", math.dist(self.state, other.state) <= _DRIFT * math.hypot(*self.state)


class Encoder:
    """BERT or another text model that interv has a layout for, or a dual encoder such as CLIP or SigLIP.

    With `remember`, every layer of all that it encodes is kept in a temporary file, for retrievers that share it.
    """

    def __init__(self, model: Any, processor: Any, *, remember: bool = False, batch_tokens: int | None = None) -> None:
        self.model = model = unwrapped(model)
        self.dual = is_dual_encoder(getattr(model, "config", None))
        self.anatomy = Anatomy(self.model.text_model if self.dual else model)
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_processor = getattr(processor, "image_processor", None) if self.dual else None
        if not hasattr(self.tokenizer, "convert_tokens_to_ids") or (self.dual and self.image_processor is None):
            raise IntervError(f"Expected the model's {'processor' if self.dual else 'tokenizer'} after the model.")
        self.name: str = (self.model if self.dual else self.anatomy.model).config.name_or_path
        self.depth, self.window = len(self.anatomy.blocks), self.anatomy.config.max_position_embeddings
        self.budget = Budget(batch_tokens or (1024 if self.anatomy.device.type == "cpu" else 16384))
        self._memos = (Memo(self._all_states), Memo(self._image_features)) if remember else None

    @classmethod
    def load(
        cls, name: str | os.PathLike[str], *, device: str | None = None, dtype: str | None = None, **options: Any
    ) -> "Encoder":
        """As `iv.load_model` would."""
        return cls(*load_model(name, device=device, dtype=dtype), **options)

    def identity(self) -> EncoderIdentity:
        config, parts = self.anatomy.config, self.model if self.dual else self.anatomy.stack
        matrices = {n: each for n, each in parts.named_parameters() if each.ndim > 1 and not n.startswith("pooler.")}
        pixels: list[float] = []
        if self.image_processor:
            picture = Image.merge("RGB", [Image.radial_gradient("L")] * 3).crop((0, 0, 256, 128))
            values = self.image_processor([picture], return_tensors="np")["pixel_values"]
            pixels = [*values.shape, *values.ravel()[:: values.size // 61].tolist()]
        return EncoderIdentity(
            str(Path(self.name).absolute()) if self.name and Path(self.name).is_dir() else self.name,
            [config.model_type, self.depth, config.hidden_size, config.num_attention_heads],
            self._ids([_PROBE])[0],
            self._states([_PROBE], [self.depth - 1]).ravel().tolist(),
            pixels,
            sample_weights(matrices),
        )

    def check_images(self, pool: Pool, user: str) -> None:
        if not self.dual:
            raise IntervError(f"{self.name or 'This encoder'} reads no images. Use one such as {IMAGE_ENCODER}.")
        pool.require("image", user)
        for row in pool.distinct("image")[0]:
            open_image(pool.examples[row])

    def texts(self, texts: Sequence[str], layers: Sequence[int]) -> Float[np.ndarray, "text layer width"]:
        """Blocks' outputs, averaged over each text's tokens. A text is cut at the encoder's window."""
        if self._memos:
            parts = [texts[start : start + 1024] for start in range(0, len(texts), 1024)]
            return np.concatenate([self._memos[0](list(map(digest, part)), part)[:, layers] for part in parts])
        return self._states(texts, layers)

    def images(self, examples: Sequence[Example]) -> Float[np.ndarray, "image width"]:
        """In the space that the two towers share."""
        if self._memos:
            return self._memos[1]([digest(content_key(example)) for example in examples], examples)
        return self._image_features(examples)

    def trainable_copy(self) -> "Encoder":
        """Of its text side, in float32 and without dropout."""
        return Encoder(copy.deepcopy(self.anatomy.stack).float().eval().requires_grad_(), self.tokenizer)

    def with_gradients(self, texts: Sequence[str]) -> Float[torch.Tensor, "text width"]:
        """The last layer's means, from one pass."""
        return pooled(self.anatomy, self._ids(texts), [self.depth - 1], pad=self.tokenizer.pad_token_id or 0)[:, 0]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        options = {"truncation": True, "max_length": self.window, "return_attention_mask": False}
        parts = (list(texts[start : start + _AT_ONCE]) for start in range(0, len(texts), _AT_ONCE))
        return [
            ids or [self.tokenizer.eos_token_id] for part in parts for ids in self.tokenizer(part, **options).input_ids
        ]

    def _all_states(self, texts: Sequence[str]) -> np.ndarray:
        return self._states(texts, range(self.depth))

    def _states(self, texts: Sequence[str], layers: Sequence[int]) -> np.ndarray:
        pad, ids = self.tokenizer.pad_token_id or 0, self._ids(texts)
        if max(map(max, ids)) >= self.anatomy.config.vocab_size:
            raise IntervError("The tokenizer gives tokens that the encoder does not have. Use the encoder's own.")
        return self._finite(mean_states(self.anatomy, ids, layers, pad=pad, budget=self.budget))

    def _image_features(self, examples: Sequence[Example]) -> np.ndarray:
        parts = []

        def work(part: slice) -> None:
            assert self.image_processor
            inputs = self.image_processor(list(map(open_image, examples[part])), return_tensors="pt")
            found = self.model.get_image_features(**self.anatomy.placed(inputs), return_dict=True)
            parts.append(found.pooler_output.float().cpu())

        with undisturbed(self.model), fast_linear(self.anatomy.device):
            self.budget.each([_IMAGE_TOKENS] * len(examples), work)
        return self._finite(torch.cat(parts))

    def _finite(self, features: torch.Tensor) -> np.ndarray:
        if not features.isfinite().all():
            dtype = self.anatomy.model.dtype
            raise IntervError(f"The encoder's states are not finite in {dtype}. Load it in bfloat16 or float32.")
        return features.numpy()

    def __repr__(self) -> str:
        return f"Encoder({self.name!r}, {self.depth} layers)"


def default_encoder(*, images: bool) -> str:
    return IMAGE_ENCODER if images else TEXT_ENCODER


def as_encoder(encoder: Encoder | str | os.PathLike[str], **options: Any) -> Encoder:
    """The options are for one that has to be loaded."""
    if not isinstance(encoder, Encoder | str | os.PathLike):
        raise IntervError("An encoder is a model's name or folder, or Encoder(model, processor) for a loaded one.")
    return encoder if isinstance(encoder, Encoder) else Encoder.load(encoder, **options)


def check_lengths(tokenizer: Callable[..., Any], window: int, examples: Sequence[Example], part: str) -> None:
    """Raise if some example's "input" or "output" would be cut."""
    long = (example for example in examples if len(getattr(example, part).encode()) > window // 4)
    while some := list(islice(long, _AT_ONCE)):
        found = tokenizer([getattr(example, part) for example in some], verbose=False)["input_ids"]
        for example, ids in zip(some, found, strict=True):
            if len(ids) > window:
                raise IntervError(
                    f"{example.where}: its {part} has {len(ids)} tokens, and the encoder reads {window}. Shorten it, "
                    "or pass --truncate (in Python, truncate=True) to go by its beginning."
                )
