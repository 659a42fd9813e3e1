"""Loading a model by name, with safe defaults."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, has_file

from interv.errors import IntervError
from interv.hooks.layouts import find_layouts, is_dual_encoder

Name = str | os.PathLike[str]


@contextmanager
def explained(name: Name) -> Iterator[None]:
    try:
        yield
    except IntervError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise IntervError(f"Cannot load {name}. Give a Hugging Face model name or a model folder. ({cause})") from error


@contextmanager
def _without_load_report() -> Iterator[None]:
    """It lists the heads that an encoder leaves unused. Weights that are missing or misshapen get our own error."""

    def wanted(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


def _readers(config: Any) -> tuple[Any, Any]:
    """The classes that load a model's processor and its weights."""
    if is_dual_encoder(config):
        return transformers.AutoProcessor, transformers.AutoModel
    layout, vision = find_layouts(config)
    if vision:
        return transformers.AutoProcessor, transformers.AutoModelForImageTextToText
    return (
        transformers.AutoTokenizer,
        transformers.AutoModelForCausalLM if layout.final_norm else transformers.AutoModel,
    )


def load_processor(name: Name, revision: str = "main") -> tuple[Any, Any]:
    """A model's config and its processor or tokenizer, without the weights."""
    with explained(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return config, _readers(config)[0].from_pretrained(name, revision=revision, trust_remote_code=False)


def placement(device: str | None, dtype: torch.dtype | str | None) -> tuple[torch.device, torch.dtype | str]:
    """With the defaults filled in. "auto" is the checkpoint's own precision."""
    try:
        target = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise IntervError(f"The device {device!r} is not available. Use cpu, or a GPU that torch can see.") from error
    if isinstance(dtype, str) and dtype not in ("float32", "bfloat16", "float16"):
        raise IntervError(f"Unknown dtype {dtype!r}. Use float32, bfloat16 or float16.")
    return target, dtype or ("float32" if target.type == "cpu" else "auto")


def require_weights(name: Name, revision: str = "main") -> None:
    """Without downloading them."""
    with explained(name):
        if not any(has_file(name, file, revision) for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
            raise IntervError(f"{name} has no {SAFE_WEIGHTS_NAME}. Save its weights with save_pretrained.")


def load_weights(
    name: Name,
    config: Any,
    *,
    device: str | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str = "main",
) -> Any:
    reader = _readers(config)[1]
    target, dtype = placement(device, dtype)
    safely = {"use_safetensors": True, "trust_remote_code": False}
    with explained(name), _without_load_report():
        model, loaded = reader.from_pretrained(
            name, revision=revision, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **safely
        )
    if mismatched := sorted(key for key, *_ in loaded["mismatched_keys"]):
        raise IntervError(
            f"The weights in {name} do not have the shapes that its config.json gives, as at {mismatched[0]}. "
            "Use the config that was saved with them."
        )
    # transformers fills missing weights with random ones. No site lies behind an encoder's pooler.
    if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith("pooler.")):
        raise IntervError(
            f"{name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, so its "
            "results would be random. Use a checkpoint that was saved whole, with its language-model head."
        )
    return model.to(target).eval()


def load_model(name: Name, *, device: str | None = None, dtype: torch.dtype | str | None = None) -> tuple[Any, Any]:
    """A model and its processor or tokenizer: on a GPU in its own precision if there is one, else in float32."""
    config, processor = load_processor(name)
    return load_weights(name, config, device=device, dtype=dtype), processor
