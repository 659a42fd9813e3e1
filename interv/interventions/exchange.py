"""Static edits in other tools' layouts. Each conversion is exact, or is refused."""

import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from interv.errors import IntervError
from interv.extras import optional
from interv.files import write_atomically
from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import check_edit, parts
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, select_by_offset
from interv.interventions.base import Intervention
from interv.interventions.static import Static

_LAYER_TYPES = {"resid": "decoder_block", "attn": "self_attn", "mlp": "mlp"}  # in steering-vectors
_LENS_HOOKS = {
    "resid_pre": "hook_resid_pre",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "resid": "hook_resid_post",
}


def from_layers(model: nn.Module, vectors: Mapping[int, Any], *, kind: str = "resid", at: Selector = "all") -> Static:
    """Vectors to add, by layer. Layers count from 0, or back from the last if they are negative."""
    depth = len(Anatomy(model).blocks)
    if outside := [layer for layer in vectors if not -depth <= operator.index(layer) < depth]:
        raise IntervError(f"There is no layer {outside[0]}: this model has layers 0 to {depth - 1}.")
    sites = {Site(kind, layer % depth): vector for layer, vector in vectors.items()}
    if len(sites) < len(vectors):
        raise IntervError("Two of these numbers name the same layer. Add their vectors first.")
    return _imported(model, sites, at)


def _imported(model: nn.Module, vectors: Mapping[Site, Any], at: Selector) -> Static:
    edit = Static(
        {site: torch.as_tensor(each).detach().float().cpu().flatten() for site, each in vectors.items()}, at=at
    )
    check_edit(Anatomy(model), edit)
    return edit


def to_layers(edit: Intervention, *, kind: str = "resid", at: str = "all") -> dict[int, Tensor]:
    """Its vectors by layer. `kind` and `at` say where your code will add them, and the edit must agree."""
    vectors = _added(edit)
    if edit.follow_up is not None or str(edit.at) != at:
        timing = f"at={edit.at!r}" + " with a follow-up" * (edit.follow_up is not None)
        raise IntervError(
            f"This edit acts {timing}, and there it would act at={at!r}, which gives other answers. To use it so "
            f"regardless, convert iv.Static(edit.vectors, at={at!r}), and measure that first."
        )
    if other := [site for site in vectors if site != Site(kind, site.layer)]:
        raise IntervError(f"This edit acts at {other[0]}, and only whole {kind!r} sites can be converted here.")
    return {site.layer: vector.detach().float().cpu().clone() for site, vector in vectors.items()}


def _added(edit: Any) -> dict[Site, Tensor]:
    if not isinstance(edit, Static) or edit.operation != "add" or any(v.ndim > 1 for v in edit.vectors.values()):
        raise IntervError("Only an edit that adds one fixed vector at each site can be converted. Use iv.intervene.")
    return edit.vectors


def from_steering_vector(
    model: nn.Module, vector: Any, *, multiplier: float = 1, token_indices: Sequence[int] | None = None
) -> Static:
    """A `SteeringVector`, as its `apply` would act with these arguments."""
    kinds = {theirs: ours for ours, theirs in _LAYER_TYPES.items()}
    if vector.layer_type not in kinds:
        raise IntervError(f"interv has no site at {vector.layer_type!r}. It has: {', '.join(kinds)}.")
    _require_plain_branch(model, kinds[vector.layer_type])
    if token_indices not in (None, [-1], (-1,)):
        raise IntervError("steering-vectors counts tokens anew in each pass, so only [-1] converts exactly.")
    scaled = {layer: multiplier * each for layer, each in vector.layer_activations.items()}
    return from_layers(model, scaled, kind=kinds[vector.layer_type], at="answer" if token_indices else "all")


def _require_plain_branch(model: nn.Module, kind: str) -> None:
    layout = Anatomy(model).layout
    if kind != "resid" and "norm" in getattr(layout, kind).path:
        raise IntervError(f"This model norms its {kind!r} branch after the place where steering-vectors adds to it.")


def to_steering_vector(model: nn.Module, edit: Intervention) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `SteeringVector`, and those of its `apply`."""
    kind, late = edit.sites[0].kind if edit.sites[0].kind in _LAYER_TYPES else "resid", str(edit.at) == "answer"
    _require_plain_branch(model, kind)
    layers = to_layers(edit, kind=kind, at="answer" if late else "all")
    options = {"token_indices": [-1], "min_token_index": None} if late else {}  # its apply refuses the two together
    return {"layer_activations": layers, "layer_type": _LAYER_TYPES[kind]}, options


def from_repeng(model: nn.Module, vector: Any, *, layers: Iterable[int], coeff: float = 1) -> Static:
    """A `ControlVector`, as a `ControlModel` with these `layer_ids` would apply it. It has directions for more."""
    depth = len(Anatomy(model).blocks)
    wanted = {layer + depth * (layer < 0) for layer in layers}
    if missing := wanted - vector.directions.keys():
        raise IntervError(f"The vector has no direction for layer {min(missing)}. Leave that layer out.")
    return from_layers(model, {layer: coeff * vector.directions[layer] for layer in sorted(wanted)})


def to_repeng(model: nn.Module, edit: Intervention) -> dict[str, Any]:
    """The arguments of `ControlVector`."""
    check_edit(anatomy := Anatomy(model), edit)
    directions = {layer: each.numpy() for layer, each in to_layers(edit).items()}
    return {"model_type": anatomy.config.model_type, "directions": directions}


def save_gguf(model: nn.Module, edit: Intervention, path: str | os.PathLike[str]) -> None:
    """A control vector for llama.cpp, which adds `direction.N` to the output of block N, counted from 0."""
    fields = to_repeng(model, edit)
    if 0 in (directions := fields["directions"]):
        raise IntervError("llama.cpp has no control vector for layer 0. Use an edit that leaves that layer alone.")
    with tempfile.TemporaryDirectory() as folder:
        writer = optional("gguf", "gguf").GGUFWriter(staged := Path(folder, "vector.gguf"), "controlvector")
        writer.add_string("controlvector.model_hint", fields["model_type"])
        writer.add_uint32("controlvector.layer_count", len(directions))
        for layer in sorted(directions):
            writer.add_tensor(f"direction.{layer}", directions[layer])
        for step in (
            writer.write_header_to_file,
            writer.write_kv_data_to_file,
            writer.write_tensors_to_file,
            writer.close,
        ):
            step()
        write_atomically(path, staged.read_bytes())


def from_transformer_lens(model: nn.Module, vectors: Mapping[str, Any], *, at: Selector = "all") -> Static:
    """Vectors to add, by the name of their hook, such as "blocks.5.hook_resid_post"."""
    kinds, sites = {theirs: ours for ours, theirs in _LENS_HOOKS.items()}, {}
    for name, vector in vectors.items():
        if not (found := re.fullmatch(r"blocks\.(\d+)\.(\w+)", name)) or found[2] not in kinds:
            raise IntervError(f"{name!r} has no site here. Use blocks.N. with one of: {', '.join(kinds)}.")
        sites[Site(kinds[found[2]], int(found[1]))] = vector
    return _imported(model, sites, at)


def to_transformer_lens(
    edit: Intervention, *, prompt_length: int | None = None
) -> list[tuple[str, Callable[..., Tensor]]]:
    """For `fwd_hooks`. Unless the edit acts at all tokens, give the width of your left-padded prompts."""
    hooks: list[tuple[str, Callable[..., Tensor]]] = []
    for part in parts(edit):
        if not isinstance(part.at, str) or part.at == "image":
            raise IntervError(f"A TransformerLens hook cannot find the tokens at={part.at!r}. Use a named timing.")
        if part.at != "all" and (prompt_length or 0) < 2:
            raise IntervError(
                f"To act at={part.at!r}, a hook must know where the prompt ends. Give a prompt_length from 2."
            )
        for site, vector in _added(part).items():
            if site.kind not in _LENS_HOOKS:
                raise IntervError(f"{site} cannot be converted. These kinds can: {', '.join(_LENS_HOOKS)}.")
            hook = partial(_lens_hook, vector.detach().clone(), part.at, prompt_length or 0)
            hooks.append((f"blocks.{site.layer}.{_LENS_HOOKS[site.kind]}", hook))
    return hooks


def _lens_hook(vector: Tensor, at: str, prompt_length: int, activation: Tensor, hook: Any = None) -> Tensor:
    """A pass of one token is a step of generation, and any other is the prompt."""
    if (tokens := activation.shape[1]) not in (1, prompt_length) and at != "all":
        raise IntervError(
            f"This pass has {tokens} tokens, and the hooks were made for prompts of {prompt_length}. "
            "Count the token that TransformerLens puts in front, and generate with its cache."
        )
    beyond = torch.arange(tokens, device=activation.device) - prompt_length * (tokens > 1)
    return (activation + select_by_offset(at, beyond)[:, None] * vector.to(activation.device)).to(activation.dtype)
