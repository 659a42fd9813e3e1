import pytest
import torch

import interv as iv
from tests.engine.cases import close, engine

pytestmark = pytest.mark.real
WORDS = [iv.Example(*pair) for pair in [("hot", "cold"), ("big", "small"), ("up", "down"), ("very old", "brand new")]]
SIZE = 128


def compare(model, processor, task, **format):
    site = iv.Site("resid", 8)
    sites = [site, iv.Site("heads", 3, 1), iv.Site("attn_logits", 5), iv.sites(model)[-1]]
    fast, plain = (
        iv.trace(model, processor, task[:2], task[2:], sites=sites, counterfactuals=0, fast=flag, **format)
        for flag in (True, False)
    )
    for name in ("explicit", "zero_shot"):
        for site_traced, expected in getattr(plain, name).items():
            assert (getattr(fast, name)[site_traced] - expected).norm() < 1e-4 * expected.norm()
    ids = iv.prepare(model, processor, task[2:], demos=task[:2], **format)["input_ids"][0]
    labels = ids[torch.from_numpy(fast.keys["explicit"][0] == "label")]
    assert processor.decode(labels) == f" {task[0].output} {task[1].output}"
    edit = iv.Static({site: fast.change(site).mean(dim=0)}, at="answer")
    scores = [iv.sweep(model, processor, task[2:], [None, edit], fast=f, **format).logprob for f in (True, False)]
    close(*scores, 1e-3)
    assert (scores[0][0] - scores[0][1]).abs().max() > 0.01
    options = {"intervention": edit, "max_new_tokens": 3, **format}
    answers = [iv.predict(model, processor, task[2:], fast=flag, **options) for flag in (True, False)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_language_model(name):
    model, tokenizer = iv.load_model(name, device="cpu")
    prompt = "Q: hot\nA: cold\n\nQ: big\nA:"
    ids = iv.prepare(model, tokenizer, WORDS[1:2], demos=WORDS[:1])["input_ids"][0].tolist()
    assert ids == tokenizer(prompt).input_ids
    ended = engine(model, tokenizer).answer_ids(WORDS[0], "cold", ended=True)
    assert ended == ids[len(tokenizer("Q: hot\nA:").input_ids) :][:2]
    if tokenizer.chat_template:
        turns = [("user", "hot"), ("assistant", "cold"), ("user", "big")]
        chat = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns], add_generation_prompt=True)
        batch = iv.prepare(model, tokenizer, WORDS[1:2], demos=WORDS[:1], template="chat")
        assert batch["input_ids"][0].tolist() == chat["input_ids"]
        prompter = engine(model, tokenizer, template="chat").prompter
        assert (prompter.stop, prompter.end_ids) == ("", {tokenizer.convert_tokens_to_ids("<|im_end|>")})
    compare(model, tokenizer, WORDS)


def test_a_vision_language_model():
    model, processor = iv.load_model("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    task = iv.scenes(4, size=SIZE)
    compare(model, processor, task, image_size=SIZE)
    prompter = engine(model, processor).prompter
    assert prompter.stop == "" and processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>") in prompter.end_ids

    ours = iv.prepare(model, processor, task[2:3], demos=task[:2], image_size=SIZE)
    messages = []
    for example in task[:3]:
        messages.append({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example.input}]})
        messages.append({"role": "assistant", "content": [{"type": "text", "text": example.output}]})
    processor.image_seq_len = 4
    theirs = processor(
        text=[processor.apply_chat_template(messages[:-1], add_generation_prompt=True)],
        images=[[example.image for example in task[:3]]],
        images_kwargs={"do_image_splitting": False, "do_resize": False, "max_image_size": {"longest_edge": SIZE}},
        return_tensors="pt",
    )
    assert torch.equal(ours["input_ids"], theirs.input_ids) and torch.equal(ours["pixel_values"], theirs.pixel_values)


def test_records_of_an_encoder_equal_its_hidden_states():
    model, tokenizer = iv.load_model("google-bert/bert-base-uncased", device="cpu")
    batch = tokenizer(["hot", "a very old tree"], padding=True, return_tensors="pt")
    with torch.no_grad(), iv.record(model, iv.sites(model, "resid")) as states:
        hidden = model(**batch, output_hidden_states=True).hidden_states
    for layer, expected in enumerate(hidden[1:]):
        close(states[iv.Site("resid", layer)], expected[[0, 1], batch.attention_mask.sum(dim=1) - 1])
