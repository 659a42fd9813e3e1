"""Noticing when a user's own hook changes the model.

Such a hook may index rows and tokens, as in `output[:, -1] += vector`, which means something else in a packed row.
Hooks that only watch are harmless, and transformers leaves some itself, so it is the change that is detected.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from interv.hooks.anatomy import Anatomy


class ChangedByHook(Exception):
    """A pass has to be repeated on whole prompts."""


def hooked_outside_stack(anatomy: Anatomy) -> bool:
    """Whether there are hooks that running the text stack piece by piece would skip."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in (anatomy.model, anatomy.base))


@contextmanager
def watching_hooks(anatomy: Anatomy) -> Iterator[None]:
    """Raise ChangedByHook if a hook that is already on the text stack or the output head changes a tensor."""
    head = anatomy.model.get_output_embeddings()
    with ExitStack() as stack:
        for module in (*anatomy.stack.modules(), *(head.modules() if head else ())):
            if module._forward_pre_hooks:
                _bracket(stack, module.register_forward_pre_hook, lambda args, kwargs: (args, kwargs))
            if module._forward_hooks:
                _bracket(stack, module.register_forward_hook, lambda _args, _kwargs, output: output)
        yield


def _bracket(stack: ExitStack, register: Callable[..., Any], subject: Callable[..., Any]) -> None:
    before: list[Tensor] = []

    def tensors(call: tuple[Any, ...]) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(subject(*call)) if isinstance(leaf, Tensor)]

    def first(_module: nn.Module, *call: Any) -> None:
        before[:] = [tensor.clone() for tensor in tensors(call)]

    def last(_module: nn.Module, *call: Any) -> None:
        after = tensors(call)
        if len(after) != len(before) or not all(map(torch.equal, before, after)):
            raise ChangedByHook
        before.clear()

    stack.enter_context(register(first, prepend=True, with_kwargs=True))
    stack.enter_context(register(last, with_kwargs=True))
