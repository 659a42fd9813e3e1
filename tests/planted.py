"""A tiny model trained so that a diagnosis of it has a known answer.

It answers "old" to the first question of a prompt, and correctly to every later one. So it scores 0 zero-shot and 1
after any demonstrations, whatever their outputs: the total contrast holds the effect, and the mapping contrast none.
The `talkative` variant answers the first question correctly and then goes on, so that only a follow-up helps it.
"""

import functools
import random

import torch

import interv as iv
from tests import zoo

INPUTS = zoo.WORDS[7:15]
MAPPING = dict(zip(INPUTS, 2 * zoo.WORDS[:4], strict=True))


def task(count=120):
    """A number makes each input distinct, and the word after it decides the output."""
    words = [INPUTS[number % len(INPUTS)] for number in range(count)]
    return iv.Task((iv.Example(f"{100 + n} {word}", MAPPING[word]) for n, word in enumerate(words)), name="planted")


def build(*, talkative=False):
    model, tokenizer = zoo.build("llama")
    model.load_state_dict(_weights(talkative))
    return model, tokenizer


@functools.cache
def _weights(talkative):
    model, tokenizer = zoo.build("llama")
    rng, examples = random.Random(0), list(task(400))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.3 if weight.ndim == 2 else 1)
    optimiser = torch.optim.AdamW(model.parameters(), lr=6e-3)
    for _ in range(300 if talkative else 150):
        texts = []
        for _ in range(8):
            shown = rng.sample(examples, 5)
            outputs = [f"{shown[0].output} old" if talkative else "old", *(example.output for example in shown[1:])]
            texts.append("".join(f"Q: {e.input}\nA: {output}\n\n" for e, output in zip(shown, outputs, strict=True)))
        ids = tokenizer(texts, return_tensors="pt")["input_ids"]
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    return model.state_dict()
