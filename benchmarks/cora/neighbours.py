"""How many of a TREC test question's top 20 share its label, with BERT and a pool of 3,000.

    python benchmarks/cora/neighbours.py DATA

DATA holds trec/train.jsonl and trec/test.jsonl.
"""

import random
from pathlib import Path

import numpy as np
import typer

import interv as iv
import retrieval as rt
from interv.theory.statistics import mean_interval

TARGETS = "Targets: 0.90 for the default, and 0.99 of each top 20 kept when the pool is reordered."
RETRIEVERS = {
    "CoRA": {},
    "CoRA, the paper's method": {"method": "paper", "energy": True},
    "No conditioning": {"conditioning": False},
    "Top-k BERT": {"retriever": "bert"},
}


def main(data: Path):
    train, queries = (iv.Task.from_file(data / f"trec/{name}.jsonl") for name in ("train", "test"))
    asked = {query.input for query in queries}
    pool = random.Random(0).sample([each for each in train if each.input not in asked], 3000)
    encoder = rt.Encoder.load("google-bert/bert-base-uncased", remember=True)
    for name, options in RETRIEVERS.items():
        index, other = (rt.build(each, encoder=encoder, progress=False, **options) for each in (pool, pool[::-1]))
        found, again = ([[hit.example for hit in hits] for hits in each.search(queries)] for each in (index, other))
        shares = [np.mean([e.output == q.output for e in row]) for row, q in zip(found, queries, strict=True)]
        low, high = mean_interval(shares, range(len(shares)), (0, 1))
        kept = min(np.mean([each in other for each in row]) for row, other in zip(found, again, strict=True))
        print(
            f"{name}: {np.mean(shares):.3f} ({low:.3f} to {high:.3f}), n = {len(shares)}; reordered, keeps {kept:.2f}"
        )
        if energy := getattr(index, "retained_energy", None):
            print(f"  layers {index.layers}, retained energy {energy}")
    print(TARGETS)


if __name__ == "__main__":
    typer.run(main)
