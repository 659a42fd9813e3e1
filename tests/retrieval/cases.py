"""Tiny random encoders, pools for them, and the paper's equations written out directly."""

from functools import cache

import numpy as np
import torch
import transformers as tf
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

import interv as iv
import retrieval as rt
from tests import zoo

DUAL = ("clip", "siglip")
DEPTH, WINDOW = 5, 24


def parts(family, seed=0):
    if family not in DUAL:
        return zoo.build(family, seed=seed, num_hidden_layers=DEPTH, max_position_embeddings=WINDOW)
    tokenizer = zoo.tokenizer()
    common = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 2}
    text = common | {"num_hidden_layers": DEPTH, "max_position_embeddings": WINDOW, "vocab_size": len(tokenizer)}
    towers = {
        "text_config": text | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        "vision_config": common | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8},
    }
    square = {"height": 16, "width": 16}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        if family == "clip":
            model = tf.CLIPModel(tf.CLIPConfig(**towers, projection_dim=7))
            processor = tf.CLIPProcessor(CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square), tokenizer)
        else:
            model = tf.SiglipModel(tf.SiglipConfig(**towers))
            processor = tf.SiglipProcessor(SiglipImageProcessorPil(size=square), tokenizer)
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model.eval(), processor


@cache
def encoder(family="bert"):
    return rt.Encoder(*parts(family))


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    found = {"".join(f" {word}" for word in random.choice(zoo.WORDS, random.integers(3, 9))) for _ in range(2 * count)}
    return [f"a{text}" for text in random.permutation(sorted(found))[:count]]


def pool(count=200, outputs=4, seed=0, images=False):
    """An output follows from the input's first word or, if there are many, is a text of its own."""
    answers = zoo.WORDS[:outputs] if outputs < 10 else texts(outputs, seed=99)
    pictures = [scene.image for scene in iv.scenes(count, size=48, seed=seed)] if images else [None] * count
    return [
        iv.Example(text, answers[(zoo.WORDS.index(text.split()[1]) if outputs < 10 else row) % outputs], picture)
        for row, (text, picture) in enumerate(zip(texts(count, seed), pictures, strict=True))
    ]


def build(examples, retriever="cora", **options):
    if retriever not in ("random", "bm25", "sbert", "rices-text"):
        options.setdefault("encoder", encoder("clip" if any(e.image for e in examples) else "bert"))
    return rt.build(examples, retriever, progress=False, **options)


def contents(found):
    return [[(hit.example.input, hit.example.output) for hit in hits] for hits in found]


def ids(found):
    return found.ids.tolist()


def scores(retriever, queries):
    """[query, example]."""
    found = retriever.search(queries, len(retriever))
    return np.array([[hit.score for hit in sorted(hits, key=lambda hit: hit.id)] for hits in found])


@cache
@torch.no_grad()
def states(family, text):
    """[layer, width]: equation 1, from one whole pass of the model's own."""
    tokens = encoder(family).tokenizer(text).input_ids
    padded = tokens + [0] * (WINDOW - len(tokens)) * (family == "siglip")
    anatomy, found = encoder(family).anatomy, []
    handles = [block.register_forward_hook(lambda _, __, output: found.append(output)) for block in anatomy.blocks]
    anatomy.stack(input_ids=torch.tensor([padded]))
    for handle in handles:
        handle.remove()
    return torch.cat(found)[:, : len(tokens)].double().mean(dim=1).numpy()


@torch.no_grad()
def visual(family, examples):
    pixels = encoder(family).image_processor([each.image for each in examples], return_tensors="pt")
    return encoder(family).model.get_image_features(**pixels).pooler_output.double().numpy()


def at(family, strings, layers):
    return np.array([states(family, text)[layers].ravel() for text in strings])


def standard(values, like=None):
    like = values if like is None else like
    return (values - like.mean(axis=0)) / like.std(axis=0)


def cosines(queries, examples):
    ours, theirs = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (queries, examples))
    return ours @ theirs.T


def fitted(inputs, conditions, ridge=1e-6):
    """Equations 4 and 5."""
    c = np.hstack([np.ones((len(inputs), 1)), standard(conditions)])
    return c @ np.linalg.solve(c.T @ c + ridge * np.eye(c.shape[1]), c.T @ standard(inputs))
