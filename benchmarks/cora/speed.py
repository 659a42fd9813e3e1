"""Time a whole CoRA build on 4,000 SST-5 examples against its peers, in one process.

    python benchmarks/cora/speed.py DATA

DATA holds sst5/train.jsonl and sst5/dev.jsonl. The encoders are loaded before the clock starts.
"""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from sentence_transformers import SentenceTransformer

import interv as iv
import retrieval as rt
from retrieval.cora.layers import cka, representatives

BERT, EXAMPLES, QUERIES, BATCH = "google-bert/bert-base-uncased", 4000, 200, 32
PRECISIONS = ["float32", "bfloat16", "int8"]
TARGETS = {"the paper, transcribed": 2, "sentence-transformers": 1.25}


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def lowered(model, precision):
    if precision == "int8":
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    return model.to(getattr(torch, precision))


@torch.no_grad()
def states(model, tokenizer, texts):
    parts = []
    for start in range(0, len(texts), BATCH):
        batch = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt")
        real = batch.attention_mask[:, None, :, None]
        hidden = torch.stack(model(**batch, output_hidden_states=True).hidden_states[1:], dim=1)
        parts.append((hidden * real).sum(dim=2) / real.sum(dim=2))
    return torch.cat(parts).numpy()


def transcription(model, tokenizer, pool):
    """Equations 1 to 7. The calibration inputs are the first of the pool, so they are not encoded twice."""
    inputs, outputs = (states(model, tokenizer, [getattr(e, part) for e in pool]) for part in ("input", "output"))
    layers = representatives(cka(inputs[:1000]), 3)
    x, y = (each[:, layers].reshape(len(pool), -1).astype(float) for each in (inputs, outputs))
    x, y = ((each - each.mean(axis=0)) / each.std(axis=0) for each in (x, y))
    c = np.hstack([np.ones((len(pool), 1)), y])
    fitted = c @ np.linalg.solve(c.T @ c + 1e-6 * np.eye(c.shape[1]), c.T @ x)
    return x @ np.linalg.svd(fitted, full_matrices=False)[2][:256].T


def main(
    data: Path, precisions: Annotated[list[str], typer.Option("--precision")] = PRECISIONS, examples: int = EXAMPLES
):
    pool = list(iv.Task.from_file(data / "sst5/train.jsonl")[:examples])
    queries, exact = iv.Task.from_file(data / "sst5/dev.jsonl")[:QUERIES], None
    for precision in precisions:
        model, tokenizer = iv.load_model(BERT, device="cpu")
        encoder = rt.Encoder(lowered(model, precision), tokenizer)
        index, ours = timed(lambda encoder=encoder: rt.CoRA.fit(pool, encoder=encoder, progress=False))
        found = [{hit.id for hit in hits} for hits in index.search(queries)]
        exact = exact or found
        overlap = np.mean([len(a & b) / 20 for a, b in zip(found, exact, strict=True)])
        print(
            f"{precision}: CoRA {ours:.1f} s, layers {index.layers}, top-20 overlap with {precisions[0]} {overlap:.3f}"
        )
        peer, texts = lowered(SentenceTransformer(BERT, device="cpu"), precision), [each.input for each in pool]
        peers = {"sentence-transformers": timed(lambda peer=peer, texts=texts: peer.encode(texts, batch_size=BATCH))[1]}
        if precision == "float32":
            peers["the paper, transcribed"] = timed(lambda m=model, t=tokenizer: transcription(m, t, pool))[1]
        for name, seconds in peers.items():
            target = f" (target {TARGETS[name]}×)" * (precision == "float32")
            print(f"  {name}: {seconds:.1f} s, {seconds / ours:.2f}×{target}", flush=True)
        if precision == "float32":
            with torch.backends.mkldnn.flags(enabled=False):
                plain = timed(lambda encoder=encoder: rt.CoRA.fit(pool, encoder=encoder, progress=False))[1]
            print(f"  CoRA without oneDNN: {plain:.1f} s")


if __name__ == "__main__":
    typer.run(main)
