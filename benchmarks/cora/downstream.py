"""Score small models with each retriever's 4 demonstrations, on 200 test queries of each set.

    python benchmarks/cora/downstream.py DATA OUT [SET ...]

DATA holds SET/train.jsonl and SET/test.jsonl. A set that is already in OUT is not run again.
"""

import random
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import interv as iv
import retrieval as rt

POOL, QUERIES, K = 3000, 200, 4
LM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
CORA = ["cora", "cora:method=paper"]
TEXT, IMAGES = [*CORA, "bm25", "bert", "sbert"], [*CORA, "rices-image"]
TEXT_SETS = ("trec", "sst5", "mrpc", "qnli", "commonsenseqa", "webquestions", "geoquery", "nl2bash", "smcalflow")
SETS = {name: (LM, TEXT, {"preset": name}) for name in TEXT_SETS}
SETS |= {
    "trec": (LM, [*TEXT, "dpp", "mlsm", "random"], {"preset": "trec"}),
    "vqav2": (VLM, [*IMAGES, "rices-text", "mmices", "random"], {"preset": "vqa", "image_size": 256}),
    "easy_vqa": (VLM, IMAGES, {"metric": "loose", "image_size": 256}),
    "flowers": (VLM, IMAGES, {"metric": "accuracy", "image_size": 256}),
    "coco_captions": (VLM, IMAGES, {"preset": "captions", "image_size": 256}),
}


def run(data, name):
    def drawn(part, count):
        examples = list(iv.Task.from_file(data / name / f"{part}.jsonl"))
        return random.Random(0).sample(examples, min(count, len(examples)))

    model, retrievers, options = SETS[name]
    pool, queries = drawn("train", POOL), drawn("test", QUERIES)
    return rt.compare(
        *iv.load_model(model), pool, queries, retrievers=retrievers, k=K, truncate=True, answers=False, **options
    )


def main(data: Path, out: Path, sets: Annotated[list[str] | None, typer.Argument()] = None):
    names = sets or list(SETS)
    for name in names:
        if not (out / name / "comparison.json").exists():
            run(data, name).save(out / name)
        print(f"\n# {name}\n\n{rt.Comparison.load(out / name)}", flush=True)
    if set(TEXT_SETS) <= set(names):
        results = [rt.Comparison.load(out / name) for name in TEXT_SETS]
        for retriever in TEXT:
            print(f"Mean over the text sets, {retriever}: {np.mean([r.score(retriever).value for r in results]):.1%}")
    print(
        "Targets for cora: on TREC, 3 points above the paper's method, bm25, bert and sbert; the best mean over the "
        "text sets; on no set significantly below the paper's method."
    )


if __name__ == "__main__":
    typer.run(main)
