"""Peak memory of iv.trace for 100 and for 1,000 queries, each in a process of its own. Linux only.

    python benchmarks/memory.py DATA

DATA holds webquestions/train.jsonl and test.jsonl. Exits with 1 if the peak grows by more than the traces kept.
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import typer

import interv as iv


def measure(data, count):
    """The process's peak and the size of the traces, in MB."""
    model, tokenizer = iv.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    demos, queries = (iv.Task.from_file(data / f"webquestions/{part}.jsonl") for part in ("train", "test"))
    traces = iv.trace(model, tokenizer, demos[:16], queries[:count])
    contexts = traces.explicit, traces.counterfactual, traces.zero_shot
    kept = sum(states.nbytes for context in contexts for states in context.values())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, kept / 1e6


def main(data: Path):
    print("| Queries | Peak memory | Traces kept |\n|---|---|---|")
    peaks = []
    for count in (100, 1000):
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            peak, kept = pool.submit(measure, data, count).result()
        peaks.append(peak)
        print(f"| {count:,} | {peak:,.0f} MB | {kept:,.0f} MB |", flush=True)
    print(f"\nThe peak grows by {peaks[1] - peaks[0]:,.0f} MB.")
    raise typer.Exit(peaks[1] - peaks[0] > kept)


if __name__ == "__main__":
    typer.run(main)
