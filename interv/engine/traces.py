"""What a trace returns, and its file."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from interv.container import Container, corrupt
from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.tasks.example import Example
from interv.tasks.images import content_key, open_image

FILE = Container("trace", version=1)
CONTEXTS = ("explicit", "counterfactual", "zero_shot")
CONTRASTS = ("total", "mapping")


@dataclass(frozen=True, repr=False)
class Traces:
    """Activations at the last prompt token, by site. Each is [query, width], on the CPU, in float32 or better.

    Attention logits are [query, head, key], left-padded with zeros, and `keys` then labels each context's keys.
    """

    explicit: dict[Site, Tensor]
    counterfactual: dict[Site, Tensor]  # the mean over `counterfactual_demos`; empty if there are none
    zero_shot: dict[Site, Tensor]
    queries: list[Example]  # one for each row
    counterfactual_demos: list[list[Example]]
    length_mismatch: list[int]  # how many tokens longer each counterfactual prompt is than the explicit one
    keys: dict[str, np.ndarray] = field(default_factory=dict)  # by context, [query, key]
    # [query, zero-shot key]: the query's own tokens, where they are the same in all contexts and are attended to
    own_keys: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.bool))
    splits: dict[str, int] = field(default_factory=dict)  # from a diagnosis: how many queries each has, in order
    settings: dict[str, Any] = field(default_factory=dict)  # from a diagnosis: its seed and protocol

    @classmethod
    def from_tensors(
        cls,
        *,
        explicit: Mapping[Site, Any],
        zero_shot: Mapping[Site, Any],
        counterfactual: Mapping[Site, Any] | None = None,
    ) -> "Traces":
        """From last-token states that any tool recorded: by site, a tensor or array of shape [query, width]."""
        contexts = [
            {site: torch.as_tensor(states).detach().cpu().float() for site, states in each.items()}
            for each in (explicit, counterfactual or {}, zero_shot)
        ]
        shapes = [{site: states.shape for site, states in each.items()} for each in contexts]
        if not explicit or not all(isinstance(site, Site) and not site.has_keys for site in explicit):
            raise IntervError('Give the states by site, as in {iv.Site("resid", 3): states}, without attention logits.')
        counts = {shape[:-1] for shape in shapes[0].values()}
        if shapes[2] != shapes[0] or shapes[1] not in ({}, shapes[0]) or [*map(len, counts)] != [1]:
            raise IntervError("Every context needs the same sites, each [query, width] for the same queries.")
        if not all(states.isfinite().all() for each in contexts for states in each.values()):
            raise IntervError("Some of these states are not finite. Record them in bfloat16 or float32.")
        return cls(contexts[0], contexts[1], contexts[2], [Example("")] * counts.pop()[0], [], [])

    def change(self, site: Site, contrast: str = "total") -> Tensor:
        """Explicit less zero-shot ("total"), or explicit less counterfactual ("mapping").

        For attention logits it covers the zero-shot prompt's keys: centred over the query's own, and 0 at the others.
        """
        if contrast not in CONTRASTS or (contrast == "mapping" and not self.counterfactual):
            raise IntervError(f'No contrast {contrast!r} here. Use "total", or "mapping" with counterfactuals traced.')
        explicit, other = self.explicit[site], (self.zero_shot if contrast == "total" else self.counterfactual)[site]
        if not site.has_keys:
            return explicit - other
        own = self.own_keys[:, *[None] * (site.axes - 1)]
        change = (explicit[..., -own.shape[-1] :] - other[..., -own.shape[-1] :]) * own
        # A softmax ignores what all of a row's logits share.
        return (change - change.sum(dim=-1, keepdim=True) / own.sum(dim=-1, keepdim=True).clamp(min=1)) * own

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors = {f"{name}/{site.name}": each for name in CONTEXTS for site, each in getattr(self, name).items()}
        labels = {}
        for name, keys in self.keys.items():
            kinds, codes = np.unique(keys, return_inverse=True)
            labels[name], tensors[f"keys/{name}"] = kinds.tolist(), torch.from_numpy(codes.reshape(keys.shape)).byte()
        fields = {
            "sites": [site.name for site in self.explicit],
            "labels": labels,
            "queries": [_stored(query, tensors) for query in self.queries],
            "counterfactual_demos": [[_stored(demo, tensors) for demo in each] for each in self.counterfactual_demos],
            "length_mismatch": self.length_mismatch,
            "splits": self.splits,
            "settings": self.settings,
        }
        FILE.write(path, tensors | {"own_keys": self.own_keys}, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Traces":
        tensors, fields = FILE.read(path)

        def under(group: str) -> dict[str, Tensor]:
            return {name.partition("/")[2]: each for name, each in tensors.items() if name.startswith(f"{group}/")}

        try:
            demos = [[_restored(demo, tensors) for demo in each] for each in fields["counterfactual_demos"]]
            explicit, counterfactual, zero_shot = (
                {Site.parse(site): found[site] for site in fields["sites"] if found} for found in map(under, CONTEXTS)
            )
            keys = {name: np.array(fields["labels"][name])[codes.numpy()] for name, codes in under("keys").items()}
            return cls(
                explicit,
                counterfactual,
                zero_shot,
                [_restored(query, tensors) for query in fields["queries"]],
                demos,
                fields["length_mismatch"],
                keys,
                tensors["own_keys"],
                fields["splits"],
                fields["settings"],
            )
        except (KeyError, TypeError) as error:
            raise corrupt(path, repr(error)) from error

    def __repr__(self) -> str:
        queries, sites, counterfactuals = map(len, (self.queries, self.explicit, self.counterfactual_demos))
        return f"Traces({queries} queries, {sites} sites, {counterfactuals} counterfactuals)"


def _stored(example: Example, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """An image file is stored by its name. One in memory is added to `tensors`, as a PNG."""
    fields: dict[str, Any] = {name: getattr(example, name) for name in ("input", "output", "answers", "options")}
    if isinstance(example.image, str | os.PathLike | None):
        return fields | {"image": example.image and os.fspath(example.image)}
    if (name := f"image/{content_key(example)}") not in tensors:
        open_image(example).save(png := io.BytesIO(), format="png")
        tensors[name] = torch.frombuffer(png.getbuffer(), dtype=torch.uint8)
    return fields | {"png": name}


def _restored(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Example:
    if png := fields.pop("png", None):
        fields["image"] = Image.open(io.BytesIO(tensors[png].numpy().tobytes()), formats=["png"]).convert("RGB")
    return Example(**fields)
