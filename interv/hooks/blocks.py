"""Running a model's own modules piece by piece, for the engine: any range of blocks, with attention supplied."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy, Visitor
from interv.hooks.passes import replaced
from interv.hooks.session import hold
from interv.hooks.sites import Site

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""(layer, queries, keys, values, scale), each tensor [head, token, dim], to the output [token, head, dim]."""

UNPACKABLE: WeakSet[nn.Module] = WeakSet()  # stacks on which `check` found the pieces to differ from the whole


def _supplied_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, interv_attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    return interv_attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling"))[None], None


AttentionInterface.register("interv", _supplied_attention)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Without dropout or gradients."""
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            if module.training:
                stack.enter_context(replaced(module, "training", False))
        yield


@contextmanager
def borrowed(anatomy: Anatomy) -> Iterator[None]:
    """The model to ourselves, without dropout or gradients."""
    with hold(anatomy) as session, ExitStack() as stack:
        if session.listeners:
            raise IntervError(
                "This function runs its own passes, which an open iv.record or iv.intervene cannot follow. "
                "Call it outside the with block; iv.predict and iv.sweep take interventions as arguments."
            )
        stack.enter_context(anatomy.base.register_forward_pre_hook(lambda *_: session.check_thread()))
        with undisturbed(anatomy.model):
            yield


class Blocks:
    """The pieces of one model. Tokens lie in one flat row, and the caller's attention says which sees which."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy

    @staticmethod
    def supports(anatomy: Anatomy) -> bool:
        # LongRoPE picks its frequencies by the length of the whole sequence, which a shared prefix does not know.
        rope = getattr(anatomy.config, "rope_parameters", None) or {}
        alike = anatomy.layer_types in (set(), {"full_attention"}, {"sliding_attention"})
        return (
            anatomy.layout.packable
            and alike
            and rope.get("rope_type") != "longrope"
            and anatomy.stack not in UNPACKABLE
        )

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Route the text stack's attention to the function given to `run`."""
        config = copy.copy(self.anatomy.config)
        config._attn_implementation_internal = "interv"  # the public setter would also change shared sub-configs
        with ExitStack() as stack:
            for block in self.anatomy.blocks:
                stack.enter_context(replaced(block.get_submodule(self.anatomy.layout.attention), "config", config))
            yield

    def embed(self, ids: Int[Tensor, " token"], images: Sequence[Tensor] = ()) -> Float[Tensor, "token width"]:
        embeddings = self.anatomy.stack.get_input_embeddings()(ids.to(self.anatomy.device))
        if images:
            features = torch.cat(list(images)).to(embeddings)
            embeddings[torch.as_tensor(ids == self.anatomy.image_token_id, device=embeddings.device)] = features
        return embeddings

    def image_features(self, inputs: dict[str, Tensor]) -> Float[Tensor, "token width"]:
        """The features of a processor's image outputs, one image after another."""
        features = self.anatomy.base.get_image_features(**self.anatomy.placed(inputs), return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])

    def run(
        self,
        embeddings: Float[Tensor, "token width"],
        positions: Int[Tensor, " token"],
        attend: Attend,
        layers: range,
        *,
        visitors: Sequence[tuple[Site, Visitor]] = (),
        hidden: Float[Tensor, "token width"] | None = None,
    ) -> Float[Tensor, "token width"]:
        """The output of the last of `layers`. Unless they start at 0, `hidden` is the input of the first."""
        calls = self._rehearse(embeddings, positions)
        state = calls[0][0][0] if hidden is None else hidden[None]
        with ExitStack() as stack:
            for site, visit in visitors:
                stack.enter_context(self.anatomy.hook(site, visit))
            for layer in layers:
                args, kwargs = calls[layer]
                state = self.anatomy.blocks[layer](state, *args[1:], **kwargs, interv_attend=attend)
        return state[0]

    def _rehearse(self, embeddings: Tensor, positions: Tensor) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The arguments that the model gives each block, learnt by running it with the blocks left out."""
        calls = []

        def note(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            return args[0]

        with ExitStack() as stack:
            for block in self.anatomy.blocks:
                stack.enter_context(replaced(block, "_call_impl", note))  # not `forward`: users' hooks must not fire
                stack.enter_context(replaced(block, "_compiled_call_impl", None))
            self.anatomy.stack(
                inputs_embeds=embeddings[None],
                position_ids=positions.to(embeddings.device)[None],
                attention_mask=embeddings.new_zeros(1, 1, 1, 1),  # a 4D mask is passed on as it is, and never read
                use_cache=False,
            )
        return calls

    def from_heads(self, layer: int, heads: Float[Tensor, " heads_width"]) -> Float[Tensor, " width"]:
        """What these outputs of a layer's heads add to the residual stream, without the projection's bias."""
        projection = self.anatomy.blocks[layer].get_submodule(self.anatomy.layout.heads.path)
        both = torch.stack([heads, 0 * heads]).to(self.anatomy.device, self.anatomy.model.dtype)
        return torch.sub(*projection(both).float().cpu())

    def logits(self, hidden: Float[Tensor, "token width"]) -> Float[Tensor, "token vocabulary"]:
        norm: nn.Module = self.anatomy.stack.get_submodule(self.anatomy.layout.final_norm)
        return self.anatomy.logits(norm(hidden))
