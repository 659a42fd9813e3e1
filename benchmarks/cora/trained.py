"""What training buys: EPR, CEIL and TTF beside CoRA on TREC, all with one small encoder. It runs on Linux.

    python benchmarks/cora/trained.py DATA

DATA holds trec/train.jsonl and trec/test.jsonl. Each retriever is built in a process of its own. EPR and CEIL get far
less feedback than was published, so that they fit a CPU.
"""

import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import typer

import interv as iv
import retrieval as rt
from interv.theory.statistics import accuracy, mean_interval

MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
POOL, QUERIES, K, TEMPLATE = 500, 200, 4, rt.PRESETS["trec"].template
FEEDBACK = {"model": MODEL, "template": TEMPLATE, "candidates": 10, "epochs": 10, "rate": 5e-5, "batch": 32}
RETRIEVERS = {
    "cora": {},
    "bert": {},
    "ttf": {"epochs": 10},
    "epr": FEEDBACK,
    "ceil": FEEDBACK | {"subsets": 3, "size": K, "set_epochs": 3},
}


def retrieve(pool, queries, name):
    encoder, start = rt.Encoder.load(ENCODER), time.perf_counter()
    retriever = rt.build(pool, name, encoder=encoder, **RETRIEVERS[name])
    seconds, ids = time.perf_counter() - start, retriever.search(queries, K).ids
    return ids, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(data: Path):
    train, test = (list(iv.Task.from_file(data / f"trec/{part}.jsonl")) for part in ("train", "test"))
    queries, asked = random.Random(0).sample(test, QUERIES), {each.input for each in test}
    pool, found = random.Random(0).sample([each for each in train if each.input not in asked], POOL), {}
    for name in RETRIEVERS:
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            found[name] = process.submit(retrieve, pool, queries, name).result()
    loaded, options, marks = iv.load_model(MODEL), sorted({each.output for each in pool}), {}
    print("| Retriever | Accuracy | Less CoRA | Build | Peak memory |\n|---|---|---|---|---|")
    for name, (ids, seconds, peak) in found.items():
        answers = (
            iv.predict(*loaded, [query], demos=[pool[row] for row in rows[::-1]], template=TEMPLATE, options=options)
            for query, rows in zip(queries, ids, strict=True)
        )
        marks[name] = np.array(
            [answer == [query.output] for answer, query in zip(answers, queries, strict=True)], float
        )
        low, high = mean_interval(gaps := marks[name] - marks["cora"], range(QUERIES), (-1, 1))
        gap = f"{100 * gaps.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"
        print(
            f"| {name} | {accuracy(marks[name], range(QUERIES))} | {gap} | {seconds:.0f} s | {peak:,.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
