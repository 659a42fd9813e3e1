"""The peak memory of a CoRA build, each in a new process. It runs on Linux.

    python benchmarks/cora/memory.py DATA

DATA holds trec/train.jsonl. Larger pools repeat its questions with a number in front, so that all inputs differ.
"""

import resource
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import typer

import interv as iv
import retrieval as rt

RUNS = [
    ("google-bert/bert-base-uncased", 5000),
    *(("sentence-transformers/all-MiniLM-L6-v2", n) for n in (5000, 50_000)),
]
TARGETS = "Targets: under 1,200 MB with BERT; apart from the index, under 10% more at 50,000 than at 5,000."


def measure(data, encoder, count):
    task = iv.Task.from_file(Path(data, "trec/train.jsonl"))
    tracemalloc.start()
    pool = [iv.Example(f"{n // len(task)} {e.input}", e.output) for n, e in enumerate(islice(cycle(task), count))]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    index = rt.CoRA.fit(pool, encoder=rt.Encoder.load(encoder, device="cpu"), progress=False)
    own = (held + index.vectors.nbytes + index.pool.keys.nbytes) / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{encoder}, {count:,} examples: peak {peak:,.0f} MB, index {own:.0f} MB, the rest {peak - own:,.0f} MB")


def main(data: Path):
    for encoder, count in RUNS:
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            pool.submit(measure, data, encoder, count).result()
    print(TARGETS)


if __name__ == "__main__":
    typer.run(main)
