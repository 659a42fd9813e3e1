"""Where each model family keeps its parts. A family is data: supporting one means adding an entry here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from interv.errors import IntervError
from interv.hooks.sites import KINDS


@dataclass(frozen=True)
class Tap:
    """The input or output of a module inside a block."""

    path: str
    side: Literal["input", "output"] = "output"
    after: str | None = None  # in a fused projection, the kind of site whose features come first


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A text stack. `blocks` and `final_norm` are relative to the stack, and the rest to one block."""

    blocks: str
    final_norm: str | None
    attention: str
    attn: Tap
    mlp: Tap
    heads: Tap
    q: Tap
    k: Tap
    resid_pre: Tap = Tap("", "input")
    resid: Tap = Tap("")
    window: str | None = None  # the config attribute that holds its sliding window
    logit_cap: str | None = None  # and the one that holds the soft cap on its output logits
    packable: bool = True  # causal, and tokens interact only through transformers' attention interface
    padded: bool = False  # it was trained on full-length rows whose padding is not masked


@dataclass(frozen=True)
class ImageOptions:
    """What to set on a processor, and on its image processor, to obtain one image size and tiling."""

    processor: dict[str, Any] = field(default_factory=dict)
    image_processor: dict[str, Any] = field(default_factory=dict)
    shrink_to: int | None = None  # longest edge, applied before the processor


@dataclass(frozen=True, kw_only=True)
class VisionLayout:
    """A model that writes image features over placeholder tokens. Its text stack has a layout of its own."""

    stack: str
    image_options: Callable[[Any, int | None, bool], ImageOptions]  # (config, size, tiling)


LLAMA = Layout(
    blocks="layers",
    final_norm="norm",
    attention="self_attn",
    attn=Tap("self_attn"),
    mlp=Tap("mlp"),
    heads=Tap("self_attn.o_proj", "input"),
    q=Tap("self_attn.q_proj"),
    k=Tap("self_attn.k_proj"),
)
MISTRAL = replace(LLAMA, window="sliding_window")
PHI3 = replace(
    MISTRAL,
    attn=Tap("resid_attn_dropout"),
    mlp=Tap("resid_mlp_dropout"),
    q=Tap("self_attn.qkv_proj"),
    k=Tap("self_attn.qkv_proj", after="q"),
)
# Their branches are normed before the add.
OLMO2 = replace(MISTRAL, attn=Tap("post_attention_layernorm"), mlp=Tap("post_feedforward_layernorm"))
GEMMA2 = replace(OLMO2, logit_cap="final_logit_softcapping", packable=False)  # packed attention has no soft cap
GPT2 = Layout(
    blocks="h",
    final_norm="ln_f",
    attention="attn",
    attn=Tap("attn"),
    mlp=Tap("mlp"),
    heads=Tap("attn.c_proj", "input"),
    q=Tap("attn.c_attn"),
    k=Tap("attn.c_attn", after="q"),
)
BERT = Layout(
    blocks="encoder.layer",
    final_norm=None,
    attention="attention.self",
    attn=Tap("attention.output.dropout"),  # the last module before the add; its parent returns the normed sum
    mlp=Tap("output.dropout"),
    heads=Tap("attention.output.dense", "input"),
    q=Tap("attention.self.query"),
    k=Tap("attention.self.key"),
    packable=False,
)
CLIP_TEXT = replace(
    LLAMA, blocks="encoder.layers", final_norm=None, heads=Tap("self_attn.out_proj", "input"), packable=False
)
SIGLIP_TEXT = replace(CLIP_TEXT, padded=True)


def _idefics3_images(config: Any, size: int | None, tiling: bool) -> ImageOptions:
    options: dict[str, Any] = {"do_image_splitting": tiling}
    if size is None:
        return ImageOptions(image_processor=options)
    step, native = config.vision_config.patch_size * config.scale_factor, config.vision_config.image_size
    if size % step or size > native:
        raise IntervError(f"This model takes image sizes that are multiples of {step}, up to {native}; got {size}.")
    # Without tiles the processor squares the image anyway, so its first resize (an enlargement) only costs time.
    options |= {"max_image_size": {"longest_edge": size}, "do_resize": tiling}
    return ImageOptions({"image_seq_len": (size // step) ** 2}, options)


def _idefics2_images(config: Any, size: int | None, tiling: bool) -> ImageOptions:
    options: dict[str, Any] = {"do_image_splitting": tiling}
    if size is not None:
        smallest, native = config.vision_config.patch_size, config.vision_config.image_size
        if not smallest <= size <= native:
            raise IntervError(f"This model takes image sizes from {smallest} to {native}; got {size}.")
        options["size"] = {"shortest_edge": size * 378 // 980, "longest_edge": size}  # the released model's ratio
    return ImageOptions(image_processor=options)


def _llava_next_images(config: Any, size: int | None, tiling: bool) -> ImageOptions:
    # The model always adds a grid of tiles to the whole view. An image no larger than one tile gets the smallest grid.
    native = config.vision_config.image_size
    if not tiling and size is not None and size > native:
        raise IntervError(f"Without tiling this model takes image sizes up to {native}; got {size}.")
    return ImageOptions(shrink_to=size if tiling else size or native)


def _llava_images(config: Any, size: int | None, tiling: bool) -> ImageOptions:
    if tiling or size not in (None, config.vision_config.image_size):
        raise IntervError(f"This model takes images of {config.vision_config.image_size} pixels alone, without tiling.")
    return ImageOptions()


IDEFICS3 = VisionLayout(stack="text_model", image_options=_idefics3_images)

LAYOUTS: dict[str, Layout] = {"llama": LLAMA, "mistral": MISTRAL, "gpt2": GPT2, "bert": BERT}
LAYOUTS |= {"qwen2": MISTRAL, "qwen3": MISTRAL, "gemma2": GEMMA2, "phi3": PHI3, "olmo2": OLMO2}
TEXT_TOWERS: dict[str, Layout] = {"clip_text_model": CLIP_TEXT, "siglip_text_model": SIGLIP_TEXT}
VISION_LAYOUTS: dict[str, VisionLayout] = {
    "idefics3": IDEFICS3,
    "idefics2": VisionLayout(stack="text_model", image_options=_idefics2_images),
    "llava": VisionLayout(stack="language_model", image_options=_llava_images),
    "llava_next": VisionLayout(stack="language_model", image_options=_llava_next_images),
}


def register_layout(model_type: str, *, like: str = "llama", **parts: Any) -> None:
    """Support another family of text model, as a known one with some `parts` of its `Layout` changed."""
    if like not in LAYOUTS:
        raise IntervError(f"Unknown family {like!r}. Use one of: {', '.join(LAYOUTS)}.")
    if unknown := parts.keys() - Layout.__annotations__:
        raise IntervError(f"A layout has no part {min(unknown)!r}. It has: {', '.join(Layout.__annotations__)}.")
    taps: dict[str, Any] = {name: Tap(path) for name, path in parts.items() if name in KINDS and isinstance(path, str)}
    LAYOUTS[model_type] = replace(replace(LAYOUTS[like], packable=False), **parts | taps)


def is_dual_encoder(config: Any) -> bool:
    """Whether it has a tower for text and one for images, as CLIP does."""
    return getattr(getattr(config, "text_config", None), "model_type", None) in TEXT_TOWERS


def find_layouts(config: Any) -> tuple[Layout, VisionLayout | None]:
    """The layouts for a transformers config. It needs no weights, so a model can be refused before it loads."""
    vision = VISION_LAYOUTS.get(config.model_type)
    model_type = config.text_config.model_type if vision else config.model_type
    if model_type in TEXT_TOWERS:
        return TEXT_TOWERS[model_type], None
    if model_type not in LAYOUTS:
        raise IntervError(
            f"Unknown architecture {model_type!r}: interv has no layout for it. "
            f"Use a model of one of these types: {', '.join([*LAYOUTS, *VISION_LAYOUTS])}. "
            "In Python, iv.check(model) may infer a layout, and iv.register_layout adds one."
        )
    return LAYOUTS[model_type], vision
