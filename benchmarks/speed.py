"""Time iv.trace and iv.sweep beside plain hooks, in one run, and check that the results are equal.

    python benchmarks/speed.py DATA

DATA holds webquestions/train.jsonl and test.jsonl. Exits with 1 if a target is missed.
"""

import os
import random
import time
from functools import partial
from pathlib import Path

import baselines
import torch
import typer

import interv as iv

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SHOTS, IMAGE_SIZE = 16, 256
TOLERANCE = 1e-4  # of a site's norm, or of a log-probability


def timed(work, repeats=1):
    """The result and the shortest time."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def ours(work):
    """The result, the time, and the time on the same matrix kernels as the baselines."""
    result, seconds = timed(work, 2)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return result, seconds, timed(work)[1]


def trace_error(traces, reference):
    pairs = zip((traces.explicit, traces.counterfactual, traces.zero_shot), reference, strict=True)
    return max(
        float(((mine[iv.Site.parse(name)][: len(theirs)] - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
        for mine, states in pairs
        for name, theirs in states.items()
    )


def row(name, baseline, seconds, same_kernels, target, error):
    met = baseline / seconds >= target and error < TOLERANCE
    cells = f"{baseline:.1f} s", f"{seconds:.1f} s", f"{baseline / seconds:.1f}×", f"{baseline / same_kernels:.1f}×"
    print(f"| {name} | {' | '.join(cells)} | {target}× {'met' if met else 'MISSED'} | {error:.0e} |", flush=True)
    return met


def floor(model, multiplications):
    """Seconds for so many multiply-adds at the best rate that this machine reaches on one of the model's matrices."""
    weight = model.model.layers[0].mlp.up_proj.weight
    inputs = torch.randn(1024, weight.shape[1], device=weight.device)
    kernels = [lambda: torch.nn.functional.linear(inputs, weight).sum().item()]
    if weight.is_cpu and torch.backends.mkldnn.is_available():
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""))
    return multiplications * min(timed(kernel, 50)[1] for kernel in kernels) / (len(inputs) * weight.numel())


def text(data, count, seed):
    model, tokenizer = iv.load_model(TEXT_MODEL, dtype="float32")
    rng = random.Random(seed)
    demos = rng.sample(list(iv.Task.from_file(data / "webquestions/train.jsonl")), SHOTS)
    queries = rng.sample(list(iv.Task.from_file(data / "webquestions/test.jsonl")), count)
    traces, *tracing = ours(lambda: iv.trace(model, tokenizer, demos, queries))
    results = []
    recipes = [
        ("whole-prompt hooks", baselines.whole_prompts, (1, 4, 8), 8, 15),
        ("a cached prefix copied per batch", baselines.cached_prefix, (8, 16, 32, 64), count, 1.5),
    ]
    for name, recipe, sizes, trial, target in recipes:
        run = partial(recipe, model, tokenizer)
        size = min(sizes, key=lambda size: timed(partial(run, demos, queries[:trial], size))[1])  # the baseline's best
        contexts = partial(run, queries=queries, size=size)
        reference, seconds = timed(partial(baselines.three_contexts, contexts, demos, traces.counterfactual_demos))
        results.append(row(f"`iv.trace` against {name}", seconds, *tracing, target, trace_error(traces, reference)))

    vectors = {site: traces.change(site).mean(dim=0) for site in traces.explicit}
    edits = [iv.Static({site: vector}) for site, vector in vectors.items()]
    swept, *sweeping = ours(lambda: iv.sweep(model, tokenizer, queries, edits))
    named = {site.name: vector for site, vector in vectors.items()}
    reference, seconds = timed(lambda: baselines.forward_per_site(model, tokenizer, queries, named))
    error = float(((swept.logprob - reference).abs() / reference.abs().clamp(min=1)).max())
    results.append(row(f"`iv.sweep`, {len(edits)} sites, against a forward per site", seconds, *sweeping, 15, error))

    def tokens(shown):
        rows = baselines.token_rows(tokenizer, shown, queries)
        return sum(map(len, rows)) - (len(rows) - 1) * len(os.path.commonprefix(rows))  # noqa: RUF071

    depth, block = len(model.model.layers), sum(w.numel() for w in model.model.layers[0].parameters() if w.ndim == 2)
    traced = depth * block * sum(map(tokens, [demos, *traces.counterfactual_demos, []]))
    lanes = sum((depth - site.layer - 1) * block + model.lm_head.weight.numel() for site in vectors)
    floors = floor(model, traced), floor(model, depth * block * tokens([]) + count * lanes)
    return results, floors


def vision(count, sample, seed):
    model, processor = iv.load_model(VISION_MODEL, dtype="float32")
    scenes = iv.scenes(SHOTS + count, alpha=0.5, seed=seed, size=IMAGE_SIZE)
    demos, queries = scenes[:SHOTS], scenes[SHOTS:]
    traces, *tracing = ours(lambda: iv.trace(model, processor, demos, queries, image_size=IMAGE_SIZE))
    run = partial(baselines.whole_image_prompts, model, processor, queries=queries[:sample], size=IMAGE_SIZE)
    reference, seconds = timed(lambda: baselines.three_contexts(run, demos, traces.counterfactual_demos))
    name = f"`iv.trace` on scenes against whole-prompt hooks ({sample} queries timed)"
    return row(name, seconds * count / sample, *tracing, 50, trace_error(traces, reference))


@torch.no_grad()
def main(data: Path, queries: int = 100, image_sample: int = 2, seed: int = 0):
    print("| Work | Baseline | interv | Speed-up | Without oneDNN | Target | Largest relative difference |")
    print("|---" * 7 + "|")
    results, floors = text(data, queries, seed)
    results.append(vision(queries, image_sample, seed))
    print(f"\nMatrix-multiplication floor: {floors[0]:.1f} s for the text trace, {floors[1]:.1f} s for the sweep.")
    raise typer.Exit(not all(results))


if __name__ == "__main__":
    typer.run(main)
