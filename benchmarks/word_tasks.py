"""Diagnose word tasks in other processes, then use each saved edit here, around plain `model.generate`.

    python benchmarks/word_tasks.py DATA

DATA holds function_vectors/abstractive/TASK.json. Exits with 1 if a target is missed.
"""

import json
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path

import transformers
import typer

import interv as iv
from interv.theory.statistics import accuracy, recovery, recovery_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MUST_NOT_ABSTAIN = ("present-past", "country-capital", "singular-plural")
TASKS = (*MUST_NOT_ABSTAIN, "antonym", "english-french", "capitalize")
MORE_QUERIES = 100


def diagnose(file, folder, seed):
    """One search serves both settings: target="best" recommends the report's strongest family."""
    report = iv.diagnose(*iv.load_model(MODEL), iv.Task.from_file(file), seed=seed)
    report.families[report.strongest].intervention.save(folder / "best.safetensors")
    report.save(folder)


def unseen(file, splits):
    """The test split, on which nothing was chosen, and examples that the diagnosis never drew."""
    drawn = {row["input"].casefold() for part in splits.values() for row in part}
    rest = [row for row in json.loads(file.read_text(encoding="utf-8")) if row["input"].casefold() not in drawn]
    return splits["test"] + random.Random(0).sample(rest, min(len(rest), MORE_QUERIES))


def marks(model, tokenizer, demos, queries, edit=None):
    prefix = "".join(f"Q: {demo['input']}\nA: {demo['output']}\n\n" for demo in demos)
    batch = tokenizer([f"{prefix}Q: {query['input']}\nA:" for query in queries], return_tensors="pt", padding=True)
    with nullcontext() if edit is None else iv.intervene(model, edit):
        output = model.generate(**batch, do_sample=False, max_new_tokens=16, stop_strings="\n", tokenizer=tokenizer)
    texts = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.split("\n")[0].strip() == query["output"] for text, query in zip(texts, queries, strict=True)]


def main(data: Path, out: Path = Path("results/word-tasks"), seed: int = 0, resume: bool = False):
    """With --resume, the diagnoses already in --out are used as they are."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    print("| Task | n | Zero-shot | 16 shots | Target | Family | Edited | Recovery |\n" + "|---" * 8 + "|")
    met, best = True, []
    for task in TASKS:
        file, folder = data / f"function_vectors/abstractive/{task}.json", out / f"{task}-seed{seed}"
        if not (resume and (folder / "report.json").exists()):
            folder.mkdir(parents=True, exist_ok=True)
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                pool.submit(diagnose, file, folder, seed).result()
        report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        queries, advice = unseen(file, report["splits"]), report["recommendation"]
        clusters = [query["input"] for query in queries]
        contexts = [marks(model, tokenizer, demos, queries) for demos in ([], report["splits"]["demos"])]
        strongest = "explicit" if advice["reason"] == "no_gain" else report["strongest"]
        for target, family, name in (("0.65", advice["family"], "intervention"), ("best", strongest, "best")):
            value, cells = None, ["", ""]
            if family == "explicit":
                met &= task not in MUST_NOT_ABSTAIN
            else:
                edit = iv.load(folder / f"{name}.safetensors")
                family += " with follow-up" * (edit.follow_up is not None)
                edited = marks(model, tokenizer, [], queries, edit)
                value, interval = recovery(edited, *contexts), recovery_interval(edited, *contexts, clusters, seed=0)
                bounds = f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "unbounded"
                cells = [accuracy(edited, clusters), "undefined" if value is None else f"{value:.2f} ({bounds})"]
                met &= target == "best" or (value or 0) >= 0.65
            best += [value or 0] * (target == "best")  # a task without a recovery counts as 0
            line = [task, len(queries), *(accuracy(each, clusters) for each in contexts), target, family, *cells]
            print(f"| {' | '.join(map(str, line))} |", flush=True)
    print(f"\nThe most accurate setting averages {statistics.mean(best):.2f}; the target is 0.9.")
    raise typer.Exit(not met or statistics.mean(best) < 0.9)


if __name__ == "__main__":
    typer.run(main)
