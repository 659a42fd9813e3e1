"""Faster float32 linear layers on processors with AVX-512.

PyTorch sends them to MKL, which leaves about half of a recent AMD core unused. oneDNN ships in the same wheel and
computes the same product. With AVX2 alone, MKL is the faster. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SMALLEST = 2**22  # multiplications; below this, oneDNN's set-up costs more than it saves


class _OneDnnLinear(TorchFunctionMode):
    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) == 3 and _suits(*args):
            inputs, count = args[0], args[0].shape[:-1].numel()
            if not count % self.step:
                return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
            rows = nn.functional.pad(inputs.reshape(count, -1), (0, 0, 0, -count % self.step))
            outputs = torch.ops.mkldnn._linear_pointwise(rows, *args[1:], "none", [], "")
            return outputs[:count].view(*inputs.shape[:-1], -1)
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad):  # it has no backward pass
        return False
    # oneDNN reads a bias as one dense row, whatever its strides are.
    if bias is not None and not (bias.is_contiguous() and bias.shape == weight.shape[:1]):
        return False
    ordinary = type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.is_contiguous()
    return ordinary and inputs.dtype == weight.dtype == torch.float32 and inputs.numel() * len(weight) >= _SMALLEST


def fast_linear(device: torch.device, *, step: int = 1) -> AbstractContextManager[Any]:
    """It leaves passes with gradients as they are, changes nothing on the model, and applies to this thread.

    oneDNN keeps half a megabyte of code for each shape that it meets. Padding rows to a multiple of `step` bounds that.
    """
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return (
        _OneDnnLinear(step)
        if device.type == "cpu" and wide and usable and not torch.is_autocast_enabled("cpu")
        else nullcontext()
    )
