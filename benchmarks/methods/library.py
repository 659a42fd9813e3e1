"""Search a library of ten edits with 8 examples of each of their tasks, and of tasks that it has no edit for.

    python benchmarks/methods/library.py DATA OUT

DATA holds the word tasks in function_vectors/. OUT keeps the library, so use a new one after changing the code.
The examples are from each edit's test split.
"""

from pathlib import Path

import typer

import interv as iv

KEPT = (
    "antonym", "capitalize", "country-capital", "present-past", "singular-plural",
    "sentiment", "person-sport", "choose_first_of_3", "choose_last_of_3", "color_v_animal_3",
)  # fmt: skip
UNRELATED = ("english-french", "product-company", "person-instrument", "country-currency", "capitalize_first_letter")
TARGETS = "Targets: the right edit first for 9 of the 10, and no offer for an unrelated task."


def main(data: Path, out: Path):
    loaded, library = iv.load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), iv.Library(out)
    files = {name: next(data.glob(f"function_vectors/*/{name}.json")) for name in (*KEPT, *UNRELATED)}
    splits = {name: iv.split(iv.Task.from_file(file), queries=40) for name, file in files.items()}
    for name in KEPT:
        if name not in library:
            library.add(name, iv.fit_method(*loaded, splits[name], "tuned"))
    found = {name: library.search(*loaded, each.test[:8]) for name, each in splits.items()}
    for name, offers in found.items():
        print(f"{name}: {'; '.join(map(repr, offers)) or 'no offer'}")
    right = sum([offer.name for offer in found[name][:1]] == [name] for name in KEPT)
    wrong = sum(bool(found[name]) for name in UNRELATED)
    print(f"Right for {right} of {len(KEPT)}. Offers for {wrong} of {len(UNRELATED)} unrelated.")
    print(TARGETS)


if __name__ == "__main__":
    typer.run(main)
