import numpy as np
import pytest
import torch
from PIL import Image

import interv as iv
import retrieval as rt

pytestmark = pytest.mark.real


def test_bert_groups_words_by_their_output():
    animals, fruit = "dog cat horse cow sheep lion wolf bear", "apple pear plum peach lemon cherry grape mango"
    pool = [iv.Example(word, name) for name, words in (("animal", animals), ("fruit", fruit)) for word in words.split()]
    index = rt.CoRA.fit(iter(pool), progress=False)
    assert [{hit.example.output for hit in hits} for hits in index.search(["tiger", "banana"], 4)] == [
        {"animal"},
        {"fruit"},
    ]
    index.identity.require(rt.Encoder(index.encoder.model.bfloat16(), index.encoder.tokenizer).identity())


def test_siglip_reads_text_as_it_was_trained_and_tells_colours_apart():
    pool = [iv.Example("", colour, Image.new("RGB", (32, 32), colour)) for colour in ("red", "green", "blue")]
    index = rt.build(pool, progress=False)
    assert index.demos(iv.Example("", image=Image.new("RGB", (40, 30), (20, 20, 230))), 1)[0].output == "blue"
    encoder, text = index.encoder, "What colour is it?"
    with torch.no_grad():
        ids = encoder.tokenizer([text], padding="max_length", max_length=64, return_tensors="pt").input_ids
        hidden = encoder.model.text_model(input_ids=ids, output_hidden_states=True).hidden_states[6][0]
    expected = hidden[: len(encoder.tokenizer(text).input_ids)].mean(dim=0)
    np.testing.assert_allclose(encoder.texts([text, "a"], [5])[0, 0], expected, atol=1e-3)
