"""Models, edits and slow references that the engine's tests share."""

from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import cycle

import torch

import interv as iv
from interv.engine.setup import open_engine
from interv.hooks.anatomy import Anatomy
from tests import zoo

built = cache(zoo.build)  # shared: a test that changes a model builds its own
KINDS = ("resid_pre", "q", "k", "heads", "attn", "mlp", "resid")
HEADS = [iv.Site("q", 0, 3), iv.Site("k", 1, 1), iv.Site("heads", 2, 2)]
OPERATIONS = ("add", "replace", "rescale", "add_renorm")
LATE = ("last", "answer", "generated")
NEW_TOKENS = 4


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def engine(model, processor, **options):
    return open_engine(model, processor, **{"max_new_tokens": NEW_TOKENS} | options)


def _noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


def static(model, *sites, seed=0, **how):
    noise = _noise(seed)
    return iv.Static({site: 2 * noise(Anatomy(model).width(site)) for site in sites}, **how)


def conditional(model, *sites, reads, seed=0, **how):
    noise, width = _noise(seed), Anatomy(model).width
    layers = [(0.3 * noise(5, width(reads)), noise(5)), (0.3 * noise(2 * len(sites), 5), noise(2 * len(sites)))]
    means, bases = ({site: noise(*rank, width(site)) for site in sites} for rank in ((), (2,)))
    return iv.Conditional(means, bases, layers, reads=reads, **how)


def routing(model, *layers, reads, seed=0, **how):
    noise, width = _noise(seed), Anatomy(model).width
    kinds = ("q", "k", "attn_logits")
    factors = {iv.Site("attn_logits", i): [0.4 * noise(2, width(iv.Site(kind, i))) for kind in kinds] for i in layers}
    return iv.Routing(
        factors, [(0.1 * noise(2 * len(layers), width(reads)), noise(2 * len(layers)))], reads=reads, **how
    )


def followed(edit, follow_up):
    edit.follow_up = follow_up
    return edit


def edits(model):
    """No edit, then every site kind, operation and timing, in an order that is not the layers'."""
    site = iv.Site
    singles = [site(kind, (index + 1) % 3) for index, kind in enumerate(KINDS)] + HEADS
    return [
        None,
        *(
            static(model, each, seed=seed, operation=operation, at=at)
            for seed, (each, operation, at) in enumerate(zip(singles, cycle(OPERATIONS), cycle(LATE[:2] + LATE)))
        ),
        static(model, site("resid", 0), at="all"),
        static(model, site("mlp", 2), site("attn", 0), site("k", 1), at="answer"),
        static(model, site("attn", 1), at="prompt"),
        static(model, site("resid", 0), at=[0, -2]),
        static(model, site("heads", 1), site("heads", 1, 0), operation="replace"),
        static(model, site("heads", 1, 0), site("heads", 1), operation="replace"),
        routing(model, 1, reads=site("resid", 0), skip=2),
        routing(model, 2, reads=site("mlp", 1), at="answer"),
        followed(routing(model, 0, 2, reads=site("resid_pre", 0)), static(model, site("k", 2), at="generated")),
        followed(static(model, site("resid", 2)), static(model, site("mlp", 0), at="generated")),
        followed(
            static(model, site("resid", 1), at="answer"),
            conditional(model, site("resid", 1), reads=site("attn", 0), at="generated", operation="rescale"),
        ),
        conditional(model, site("resid", 1), reads=site("resid", 1)),
        conditional(model, site("mlp", 2), site("heads", 1, 1), reads=site("resid", 0), at="answer"),
        conditional(model, site("resid", 0), reads=site("q", 0, 1), at="generated", operation="add_renorm"),
    ]


def edited(model, edit, **options):
    return nullcontext() if edit is None else iv.intervene(model, edit, **options)


@torch.no_grad()
def forced_logprob(model, batch, edit, answer):
    """The answer's log-probability after one unpadded prompt, from the model's own forward pass."""
    length = batch["input_ids"].shape[1]
    ids = torch.cat([batch["input_ids"], torch.tensor([answer])], dim=1)
    with edited(model, edit, prompt_lengths=length):
        logits = model(**batch | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits
    return logits[0, length - 1 : -1].log_softmax(dim=1)[range(len(answer)), answer].sum()


@contextmanager
def watching(module):
    """The first argument of each call of the module."""
    calls = []
    with module.register_forward_pre_hook(lambda _, a, k: calls.append((*a, *k.values())[0]), with_kwargs=True):
        yield calls
