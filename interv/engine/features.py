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


class ImageFeatures:
    def __init__(self, blocks: Blocks, prompter: Prompter, budget: Budget) -> None:
        self.blocks, self.prompter, self.budget = blocks, prompter, budget
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0
        self._patches = budget.tokens  # of the latest image; until one is seen, assume that it fills a batch

    def of(self, pictures: Sequence[Picture]) -> list[Tensor]:
        missing = list({picture.key: picture for picture in pictures if picture.key not in self._kept}.values())
        for group in (missing[:1], missing[1:]):
            self.budget.each([self._patches] * len(group), lambda part, group=group: self._encode(group[part]))  # type: ignore[misc]
        for picture in pictures:
            self._kept.move_to_end(picture.key)
        features = [self._kept[picture.key] for picture in pictures]
        while self._bytes > MEMORY:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return features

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
            self._kept[picture.key] = part.clone()
            self._bytes += part.nbytes
