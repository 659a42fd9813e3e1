"""A layout resolved against one loaded model: its modules, its widths, and hooks on its sites."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from interv.errors import IntervError
from interv.hooks.layouts import Tap, find_layouts
from interv.hooks.sites import PER_HEAD, Site

Visitor = Callable[[Float[Tensor, "batch token width"]], Tensor | None]
"""Sees a site's activation, and returns a new one or None. It never writes in place."""


def unwrapped(model: Any) -> Any:
    """The module inside an nnsight model, which loads its weights only when asked. Anything else is left as it is."""
    if isinstance(model, nn.Module) or not hasattr(model, "interleaver"):
        return model
    if not getattr(model, "dispatched", True):
        model.dispatch()
    return model._module


def transformer_in(model: nn.Module) -> PreTrainedModel:
    inner = model.modules() if isinstance(model := unwrapped(model), nn.Module) else ()
    if (root := next((module for module in inner if isinstance(module, PreTrainedModel)), None)) is None:
        raise IntervError(f"Expected a loaded transformers model, not {type(model).__name__}. See iv.load_model.")
    return root


class Anatomy:
    def __init__(self, model: nn.Module) -> None:
        root = transformer_in(model)
        self.model: Any = root
        self.layout, self.vision = find_layouts(root.config)
        self.base: Any = root.base_model  # takes token ids, whatever head is on top
        stack: Any = self.base.get_submodule(self.vision.stack) if self.vision else self.base
        config: Any = stack.config
        self.stack, self.config = stack, config
        self.blocks: list[nn.Module] = list(attrgetter(self.layout.blocks)(self.stack))
        self.hidden_size: int = self.config.hidden_size
        self.layer_types: set[str] = set(getattr(config, "layer_types", None) or ())
        slides = self.layer_types != {"full_attention"}
        self.window: int | None = getattr(config, self.layout.window or "", None) if slides else None  # of some layer
        self.image_token_id: int | None = root.config.image_token_id if self.vision else None

    def head_count(self, kind: str) -> int:
        grouped = getattr(self.config, "num_key_value_heads", None) if kind == "k" else None
        return grouped or self.config.num_attention_heads

    def width(self, site: Site) -> int:
        """The site's number of features or, for attention logits, of heads. Raises if this model has no such site."""
        if not isinstance(site, Site):
            raise IntervError(f'Expected a site such as iv.Site("resid", 3), not {site!r}.')
        if site.layer >= len(self.blocks):
            raise IntervError(f"{site} does not exist: this model has layers 0 to {len(self.blocks) - 1}.")
        if site.kind not in PER_HEAD:
            return self.hidden_size
        heads = self.head_count(site.kind)
        if site.head is not None and site.head >= heads:
            raise IntervError(f"{site} does not exist: {site.kind!r} has heads 0 to {heads - 1} in this model.")
        head_width = getattr(self.config, "head_dim", None) or self.hidden_size // self.config.num_attention_heads
        return (1 if site.has_keys else head_width) * (heads if site.head is None else 1)

    def checked(self, sites: Site | Iterable[Site]) -> list[Site]:
        """The sites as a list without repeats, all of which exist."""
        found = list(dict.fromkeys(sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]))
        if not found:
            raise IntervError("No sites were given. Name at least one, or use iv.sites(model).")
        for site in found:
            self.width(site)
        return found

    def tapped(self, site: Site, visit: Visitor) -> tuple[nn.Module, str, Callable[[Any], Any]]:
        """The module that holds the site, its "input" or "output", and `visit` as a function of that whole value."""
        width = self.width(site)
        tap: Tap = getattr(self.layout, site.kind)
        start = (self.width(Site(tap.after, site.layer)) if tap.after else 0) + (site.head or 0) * width

        def on_tensor(whole: Tensor) -> Tensor:
            if whole.shape[-1] == width:
                edited = visit(whole)
                return whole if edited is None else edited
            edited = visit(whole[..., start : start + width])
            return whole if edited is None else whole.slice_scatter(edited, -1, start, start + width)

        def change(value: Any) -> Any:
            return (on_tensor(value[0]), *value[1:]) if isinstance(value, tuple) else on_tensor(value)

        return self.blocks[site.layer].get_submodule(tap.path), tap.side, change

    def hook(self, site: Site, visit: Visitor, *, prepend: bool = False) -> RemovableHandle:
        """Call `visit` whenever the model computes `site`."""
        module, side, change = self.tapped(site, visit)
        if side == "input":
            return module.register_forward_pre_hook(lambda _, args: change(args), prepend=prepend)
        return module.register_forward_hook(lambda _, __, output: change(output), prepend=prepend)

    def logits(self, normed: Float[Tensor, "token width"]) -> Float[Tensor, "token vocabulary"]:
        """From the states after the final norm."""
        logits = self.model.get_output_embeddings()(normed).float()
        return (
            cap * (logits / cap).tanh() if (cap := getattr(self.config, self.layout.logit_cap or "", None)) else logits
        )

    @property
    def device(self) -> torch.device:
        """Where the model takes its token ids."""
        device = self.stack.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device  # offloaded weights

    def placed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Inputs on the model's device, with pixels in its precision."""
        dtype = self.model.dtype
        return {name: v.to(self.device, dtype if v.is_floating_point() else None) for name, v in inputs.items()}


def sites(model: nn.Module, *kinds: str) -> list[Site]:
    """Every layer's sites of the given kinds (`attn`, `mlp` and `resid` if none), in the order they are computed."""
    anatomy = Anatomy(model)
    found = [Site(kind, layer) for kind in kinds or ("attn", "mlp", "resid") for layer in range(len(anatomy.blocks))]
    return sorted(anatomy.checked(found), key=lambda site: site.order)
