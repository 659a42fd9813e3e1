"""The function-vector head search, against one batched forward for each head.

    python benchmarks/methods/heads.py DATA

DATA holds function_vectors/abstractive/singular-plural.json. The baseline is timed on a few heads spread over the
layers, as its cost is the same for each.
"""

import time
from pathlib import Path

import torch
import typer

import interv as iv
from interv.methods import function_vector
from interv.methods.catalog import open_lab, plan
from interv.progress import Stages
from interv.theory.settings import Settings

PROMPTS, TIMED, TARGET = 25, 6, 10


@torch.no_grad()
def chance(model, batch, gold, site=None, mean=None):
    def patch(_, inputs):
        heads = inputs[0].clone()
        heads[:, -1].unflatten(1, (-1, len(mean)))[:, site.head] = mean
        return (heads,)

    handle = site and model.model.layers[site.layer].self_attn.o_proj.register_forward_pre_hook(patch)
    logits = model(**batch, logits_to_keep=1, use_cache=False).logits[:, -1]
    if handle:
        handle.remove()
    return logits.softmax(dim=1)[range(len(gold)), gold].mean().item()


def main(data: Path):
    model, tokenizer = iv.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    task = iv.Task.from_file(data / "function_vectors/abstractive/singular-plural.json")
    lab = open_lab(model, plan(model, tokenizer, task, Settings(shots=10)), Stages(shown=False))
    means, start = function_vector.head_means(lab), time.perf_counter()
    effects = function_vector.head_effects(lab, means, PROMPTS)
    ours = time.perf_counter() - start

    queries, sets = lab.training[::-1][:PROMPTS], lab.counterfactuals
    texts = [lab.engine.prompter.text(sets[number % len(sets)], query) for number, query in enumerate(queries)]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    gold = [tokenizer(f" {query.output}").input_ids[0] for query in queries]
    base, start = chance(model, batch, gold), time.perf_counter()
    timed = [*sorted(effects, key=effects.get)[-2:], *list(means)[:: len(means) // (TIMED - 2)][: TIMED - 2]]
    error = max(abs(chance(model, batch, gold, site, means[site]) - base - effects[site]) for site in timed)
    theirs = (time.perf_counter() - start) / TIMED * len(means)
    print(f"{len(means)} heads: {ours:.1f} s against {theirs:.0f} s, {theirs / ours:.0f}× (target {TARGET}×)")
    print(f"The timed heads' effects, up to {max(effects.values()):.1e}, agree to {error:.0e}.")


if __name__ == "__main__":
    typer.run(main)
