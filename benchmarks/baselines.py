"""What a user would write without interv: forward hooks on a Llama-style text stack."""

import copy
import os
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.utils.rnn import pad_sequence

TEMPLATE = "Q: {input}\nA: {output}\n\n"


def modules(stack):
    """By site name."""
    return {
        f"{kind}.{layer}": module
        for layer, block in enumerate(stack.layers)
        for kind, module in (("attn", block.self_attn), ("mlp", block.mlp), ("resid", block))
    }


def token_rows(tokenizer, demos, queries):
    prefix = "".join(TEMPLATE.format(input=demo.input, output=demo.output) for demo in demos)
    return tokenizer([f"{prefix}Q: {query.input}\nA:" for query in queries])["input_ids"]


@contextmanager
def _recording(stack, columns, states):
    def keep(name, output):
        output = output[0] if isinstance(output, tuple) else output
        states.setdefault(name, []).append(output[torch.arange(len(output)), columns])

    with ExitStack() as hooks:
        for name, module in modules(stack).items():
            hooks.enter_context(module.register_forward_hook(lambda _m, _a, output, name=name: keep(name, output)))
        yield


def _in_batches(stack, rows, size, cache=None):
    """Sorted by length and padded on the right, where a causal model needs no mask."""
    order, states = sorted(range(len(rows)), key=lambda index: len(rows[index])), {}
    for start in range(0, len(rows), size):
        batch = [torch.tensor(rows[index]) for index in order[start : start + size]]
        options = {"use_cache": False}
        if cache is not None:
            copied = copy.deepcopy(cache)
            copied.batch_repeat_interleave(len(batch))
            options = {"past_key_values": copied}
        with _recording(stack, torch.tensor([len(row) - 1 for row in batch]), states):
            stack(pad_sequence(batch, batch_first=True).to(stack.device), **options)
    return {name: torch.cat(parts)[torch.tensor(order).argsort()].cpu() for name, parts in states.items()}


def whole_prompts(model, tokenizer, demos, queries, size):
    return _in_batches(model.model, token_rows(tokenizer, demos, queries), size if demos else 32)


def cached_prefix(model, tokenizer, demos, queries, size):
    """Run the shared tokens once, and copy their cache for each batch."""
    rows = token_rows(tokenizer, demos, queries)
    shared = min(len(os.path.commonprefix(rows)), min(map(len, rows)) - 1)  # noqa: RUF071
    prefix = model.model(torch.tensor([rows[0][:shared]], device=model.device), use_cache=True)
    return _in_batches(model.model, [row[shared:] for row in rows], size, prefix.past_key_values)


def whole_image_prompts(model, processor, demos, queries, size):
    """One chat with all its images a query. `size` is the images' edge, for SmolVLM."""
    states = {}
    processor = copy.deepcopy(processor)
    processor.image_seq_len = (size // (model.config.vision_config.patch_size * model.config.scale_factor)) ** 2
    options = {"do_image_splitting": False, "do_resize": False, "max_image_size": {"longest_edge": size}}
    for query in queries:
        turns = []
        for example in (*demos, query):
            turns.append({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example.input}]})
            turns.append({"role": "assistant", "content": [{"type": "text", "text": example.output}]})
        text = processor.apply_chat_template(turns[:-1], add_generation_prompt=True)
        images = [[example.image for example in (*demos, query)]]
        inputs = processor(text=[text], images=images, return_tensors="pt", **options).to(model.device)
        with _recording(model.model.text_model, torch.tensor([-1]), states):
            model.model(**inputs, use_cache=False)
    return {name: torch.cat(parts).cpu() for name, parts in states.items()}


def three_contexts(run, demos, swapped):
    """Explicit, mean counterfactual and zero-shot states. A counterfactual that repeats is run once."""
    keys = [tuple(demo.output for demo in each) for each in swapped]
    states = {key: run(each) for key, each in dict(zip(keys, swapped, strict=True)).items()}
    explicit = run(demos)
    return explicit, {name: sum(states[key][name] for key in keys) / len(keys) for name in explicit}, run([])


def forward_per_site(model, tokenizer, queries, vectors):
    """[site, query]: the gold first token's log-probability with each vector added at the last token."""
    rows = [torch.tensor(row) for row in token_rows(tokenizer, [], queries)]
    ids = pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left").to(model.device)
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    gold = torch.tensor([row[:1] for row in tokenizer([" " + query.output for query in queries])["input_ids"]])
    scores = []
    for name, vector in vectors.items():

        def add(_module, _args, output, vector=vector):
            (output[0] if isinstance(output, tuple) else output)[:, -1] += vector.to(model.device)

        with modules(model.model)[name].register_forward_hook(add):
            logits = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, use_cache=False).logits
        scores.append(logits[:, 0].log_softmax(dim=1).cpu().gather(1, gold)[:, 0])
    return torch.stack(scores)
