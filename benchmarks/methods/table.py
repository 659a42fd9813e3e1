"""The paper's table 4 on small models: every method on six tasks, with up to 50 queries a split.

    python benchmarks/methods/table.py DATA OUT [TASK ...]

DATA holds the files named in TASKS. Run it again to resume.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

import interv as iv

LM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ("singular-plural", "country-capital", "antonym")
TASKS = {name: (LM, f"function_vectors/abstractive/{name}.json", {}) for name in WORDS} | {
    "trec": (LM, "trec/train.jsonl", {}),
    "vqav2": (VLM, "vqav2/train.jsonl", {"image_size": 256, "scoring": "loose"}),
    "flowers": (VLM, "flowers/train.jsonl", {"image_size": 256}),
}
TARGETS = (
    "Targets: on singular-plural, seven of the nine published methods 20 points above zero-shot, all in 30 minutes; "
    "on average, an edit of ours within 2 points of the best of them, at half its time to fit."
)


def main(data: Path, out: Path, tasks: Annotated[list[str] | None, typer.Argument()] = None):
    reports = []
    for name in tasks or TASKS:
        if not (file := out / name / "report.json").exists():
            model, path, settings = TASKS[name]
            task = iv.Task(iv.Task.from_file(data / path), name=name)
            print(iv.compare(*iv.load_model(model), task, queries=50, out=out / name, **settings), flush=True)
        reports.append(json.loads(file.read_text(encoding="utf-8")))
    if len({str(each["settings"]["software"]) for each in reports}) > 1:
        raise typer.BadParameter(f"The results in {out} come from different code. Use a new folder.")
    print("| Method |", *(f"{each['task']}, n = {each['n']} |" for each in reports), "Mean | Fit, s |")
    print("|---" * (len(reports) + 3) + "|")
    for part in ("baselines", "methods"):
        for name in reports[0][part]:
            rows = [each[part][name] for each in reports]
            cells = (
                "{:.0f} ({:.0f} to {:.0f}) |".format(*(100 * x for x in (r["accuracy"], *r["accuracy_interval"])))
                for r in rows
            )
            accuracy, seconds = mean(r["accuracy"] for r in rows), mean(r["cost"]["seconds_to_fit"] for r in rows)
            print(f"| `{name}` |", *cells, f"{100 * accuracy:.1f} | {seconds:.0f} |")
    print(f"\n{TARGETS}")


if __name__ == "__main__":
    typer.run(main)
