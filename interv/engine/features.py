"""Image features, computed once per content and kept within a memory budget."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor

from interv.engine.batching import Budget
from interv.errors import IntervError
from interv.hooks.blocks import Blocks
from interv.tasks.prompts import Picture, Prompter

MEMORY = 8 * 2**30  # bytes, in the CPU's memory
_PATCH_AREA = 3 * 16 * 16  # pixel values in a typical patch, to count images against the token budget


class ImageStore:
    """One model's features, least recently used first. Engines with the same image settings can share a store."""

    def __init__(self) -> None:
        self.kept: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def add(self, key: str, features: Tensor) -> None:
        self.kept[key] = features
        self._bytes += features.nbytes

    def take(self, keys: Sequence[str]) -> list[Tensor]:
        for key in keys:
            self.kept.move_to_end(key)
        features = [self.kept[key] for key in keys]
        while self._bytes > MEMORY:
            self._bytes -= self.kept.popitem(last=False)[1].nbytes
        return features


class ImageFeatures:
    def __init__(self, blocks: Blocks, prompter: Prompter, budget: Budget, shared: ImageStore | None) -> None:
        self.blocks, self.prompter, self.budget = blocks, prompter, budget
        self.store, self._shared = shared or ImageStore(), shared is not None
        self._patches = budget.tokens  # of the latest image; until one is seen, assume that it fills a batch

    def of(self, pictures: Sequence[Picture]) -> list[Tensor]:
        missing = list({picture.key: picture for picture in pictures if picture.key not in self.store.kept}.values())
        # Rounding depends on the batch, and what a shared store holds must not depend on who filled it.
        for group in [[picture] for picture in missing] if self._shared else (missing[:1], missing[1:]):
            self.budget.each([self._patches] * len(group), lambda part, group=group: self._encode(group[part]))  # type: ignore[misc]
        return self.store.take([picture.key for picture in pictures])

    def _encode(self, pictures: list[Picture]) -> None:
        inputs = self.prompter.pixels([[picture] for picture in pictures])
        self._patches = max(1, inputs["pixel_values"][0].numel() // _PATCH_AREA)
        features, counts = self.blocks.image_features(inputs).cpu(), [picture.tokens for picture in pictures]
        if len(features) != sum(counts):
            raise IntervError(
                f"The model made {len(features)} image features for {sum(counts)} placeholders. "
                "Use the processor that belongs to this model."
            )
        for picture, part in zip(pictures, features.split(counts), strict=True):
            self.store.add(picture.key, part.clone())
