"""What the hooks should compute, written without them: one unpadded row at a time, with indices spelt out."""

from contextlib import contextmanager

import torch
from torch.nn.functional import pad

from tests import zoo

IMAGE = 3
PATHS = {
    "llava": "model.language_model.layers",
    "gpt2": "transformer.h",
    "bert": "encoder.layer",
    "idefics3": "model.text_model.layers",
    "idefics2": "model.text_model.layers",
    "llava_next": "model.language_model.layers",
}


def blocks(model):
    return model.get_submodule(PATHS.get(model.config.model_type, "model.layers"))


def noise(*shape, seed=0):
    return torch.randn(*shape or (zoo.WIDTH,), generator=torch.Generator().manual_seed(seed))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def differs(one, other):
    return (one - other).abs().max() > 0.01


def output(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def text(*lengths, side="left", filler=0):
    """Rows of random tokens. `filler` is the padding token."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(7, 200, (length,), generator=generator) for length in lengths]
    gaps = [(max(lengths) - length, 0)[:: 1 if side == "left" else -1] for length in lengths]
    return {
        "input_ids": torch.stack([pad(row, gap, value=filler) for row, gap in zip(rows, gaps, strict=True)]),
        "attention_mask": torch.stack([pad(torch.ones_like(row), gap) for row, gap in zip(rows, gaps, strict=True)]),
    }


def unpadded(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    return [{"input_ids": ids[real][None], "attention_mask": real[real][None].long()} for ids, real in pairs]


def positioned(batch):
    return batch | {"position_ids": (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)}


def extended(batch, tokens):
    extra = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return batch | {name: torch.cat([batch[name], values], dim=1) for name, values in extra.items()}


def generate(model, batch, steps=3, **options):
    """The new tokens [batch, step] and their logits [batch, step, vocabulary]."""
    options = {"suppress_tokens": list(range(7)), "do_sample": False} | options
    result = model.generate(**batch, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences[:, -len(result.logits) :], torch.stack(result.logits, dim=1)


def positions(at, ids, prompt):
    """The indices that a selector means in one unpadded row, whose first `prompt` tokens are its prompt."""
    if not isinstance(at, str):
        return [index + prompt if index < 0 else index for index in ([at] if isinstance(at, int) else at)]
    return {
        "last": [prompt - 1],
        "answer": list(range(prompt - 1, len(ids))),
        "generated": list(range(prompt, len(ids))),
        "prompt": list(range(prompt)),
        "all": list(range(len(ids))),
        "image": [index for index in range(prompt) if ids[index] == IMAGE],
    }[at]


def run(model, row, layer, indices=(), change=None):
    """One row's output and the block's state, each [token, ...], after `change` to the state at `indices`."""
    states = []

    def hook(_module, _args, state):
        state = state.clone()
        if change:
            state[0, indices] = change(state[0, indices])
        states.append(state[0])
        return state

    with blocks(model)[layer].register_forward_hook(hook):
        return output(model, row)[0], states[0]


def marks(model):
    """Everything that a context could leave behind on a model."""
    return {
        name: (type(module), set(vars(module)), list(module._forward_hooks), list(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }


@contextmanager
def untouched(model):
    before = marks(model)
    yield
    assert marks(model) == before
