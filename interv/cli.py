"""The `interv` command. Torch is imported only once the arguments and the task file have passed."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import interv as iv
from interv.command import (
    Columns,
    Device,
    Dtype,
    column_map,
    command,
    read_queries,
    require_new,
    run_command,
    unescaped,
)
from interv.errors import IntervError
from interv.files import write_atomically
from interv.report import folder
from interv.study.config import read_config
from interv.tasks.splits import split
from interv.tasks.task import Task
from interv.theory.settings import BEST, Settings

BUILT_IN = "scenes"

app = command("Find out whether an edit to a model's activations can replace its demonstrations.")

TaskFile = Annotated[
    Path, Argument(help=f"A task file, a folder of class folders, or '{BUILT_IN}' for the built-in task.")
]
Model = Annotated[str, Option(help="A Hugging Face model name, or a model folder.")]
Shots = Annotated[int, Option(help="Demonstrations.")]
Seed = Annotated[int, Option(help="Draws the demonstrations and the splits.")]
Queries = Annotated[int, Option(help="The most queries in each of the four splits.")]
Target = Annotated[str, Option(help=f"The recovery to reach, or '{BEST}' for the most accurate edit.")]
Template = Annotated[str | None, Option(help=r"Such as 'Q: {input}\nA: {output}\n\n', or 'chat'.")]
Scoring = Annotated[str | None, Option(help="exact (the default), loose or options.")]
ImageSize = Annotated[int | None, Option(help="In pixels. By default the encoder's own.")]
Tiling = Annotated[bool, Option(help="Let the processor cut images into tiles.")]
Alpha = Annotated[float | None, Option(help=f"For '{BUILT_IN}': the share of queries that ask for the shape.")]


@app.command()
def diagnose(
    task: TaskFile,
    model: Model,
    out: Annotated[Path, Option(help="The folder for the report and the intervention.")],
    shots: Shots = Settings.shots,
    seed: Seed = Settings.seed,
    queries: Queries = Settings.queries,
    target: Target = str(Settings.target),
    confirm: Annotated[
        bool, Option(help="Check the rule's pick on validation queries that the search did not see.")
    ] = True,
    calibration: Annotated[Path | None, Option(help="A file from interv calibrate, instead of interv's own.")] = None,
    template: Template = None,
    scoring: Scoring = None,
    protocol: Annotated[str, Option(help="default or paper.")] = Settings.protocol,
    counterfactuals: Annotated[
        int, Option(help="Sets of demonstrations with swapped outputs.")
    ] = Settings.counterfactuals,
    image_size: ImageSize = None,
    tiling: Tiling = False,
    alpha: Alpha = None,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Recommend the cheapest edit that replaces a task's demonstrations, or abstain."""
    settings = Settings(
        shots=shots,
        seed=seed,
        queries=queries,
        target=_target(target),
        confirm=confirm,
        template=template and unescaped(template),
        scoring=scoring,
        protocol=protocol,
        counterfactuals=counterfactuals,
        image_size=image_size,
        tiling=tiling,
    )
    examples = _task(task, settings, alpha, column)
    folder.require_writable(out)

    from interv.engine.loading import load_processor, load_weights
    from interv.report.report import run
    from interv.theory.episode import plan_episode

    rule = iv.Calibration.load(calibration)
    config, processor = load_processor(model)
    episode = plan_episode(config, processor, examples, settings)
    report = run(load_weights(model, config, device=device, dtype=dtype), episode, rule, progress=True)
    try:
        report.save(out)
    finally:
        print(f"\n{report}")
    written = [folder.PAGE, folder.JSON, *([] if report.intervention is None else [folder.INTERVENTION])]
    print(f"\nSaved in {out}: {', '.join(written)}")


@app.command()
def apply(
    intervention: Annotated[Path, Argument(help="A saved intervention, or the folder of a diagnosis.")],
    queries: Annotated[
        Path | None, Argument(help="A task file, which needs no outputs, or a folder of images.")
    ] = None,
    query: Annotated[list[str] | None, Option(help="An input, instead of a file. Repeatable.")] = None,
    image: Annotated[Path | None, Option(help="An image to ask about, instead of a file.")] = None,
    model: Annotated[str | None, Option(help="By default the model that the intervention names.")] = None,
    out: Annotated[Path | None, Option(help="A new JSON Lines file for the queries with their answers.")] = None,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Answer new queries with a saved intervention and no demonstrations. Prints one answer a line."""
    asked = read_queries(queries, query, image, column)
    if out is not None:
        require_new(out)
    edit = iv.load(intervention / folder.INTERVENTION if intervention.is_dir() else intervention)
    if not (name := model or (edit.identity and edit.identity.name)):
        raise IntervError(f"{intervention} does not name its model. Give it with --model.")

    answers = iv.predict(*iv.load_model(name, device=device, dtype=dtype), asked, intervention=edit)
    if out is not None:
        rows = [
            {"input": each.input} | ({"image": str(each.image)} if each.image else {}) | {"answer": answer}
            for each, answer in zip(asked, answers, strict=True)
        ]
        write_atomically(out, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    for answer in answers:
        print("\\n".join(answer.splitlines()))


@app.command()
def compare(
    task: TaskFile,
    model: Model,
    out: Annotated[Path, Option(help="The folder for the table and the edits. Run it again to resume.")],
    method: Annotated[list[str] | None, Option(help="Such as live. Repeatable; by default all.")] = None,
    original: Annotated[bool, Option(help="Keep each method's published timing, scale and learning rates.")] = False,
    shots: Shots = Settings.shots,
    seed: Seed = Settings.seed,
    queries: Queries = Settings.queries,
    target: Target = str(Settings.target),
    template: Template = None,
    scoring: Scoring = None,
    image_size: ImageSize = None,
    tiling: Tiling = False,
    alpha: Alpha = None,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Run the published methods beside interv's own edits, on the same splits."""
    settings = Settings(
        shots=shots,
        seed=seed,
        queries=queries,
        target=_target(target),
        template=template and unescaped(template),
        scoring=scoring,
        image_size=image_size,
        tiling=tiling,
    )
    examples = _task(task, settings, alpha, column)
    folder.require_writable(out)

    from interv.comparison.running import run_comparison
    from interv.engine.loading import load_processor, load_weights
    from interv.methods.catalog import chosen_methods
    from interv.theory.episode import plan_episode

    methods, (config, processor) = chosen_methods(method or None), load_processor(model)
    episode = plan_episode(config, processor, examples, settings)
    weights = load_weights(model, config, device=device, dtype=dtype)
    print(f"{run_comparison(weights, episode, methods, out, original=original, progress=True)}\n\nSaved in {out}")


@app.command()
def check(
    model: Annotated[str, Argument(help="A Hugging Face model name, or a model folder.")],
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Test that interv's hooks and its fast path are right on a model. Exits with 1 if the hooks are not."""
    print(result := iv.check(iv.load_model(model, device=device, dtype=dtype)[0]))
    raise Exit(int(not result.passed))


library = command("Keep saved edits in a folder, and find the one that suits a new task.")
app.add_typer(library, name="library")
LibraryFolder = Annotated[Path, Argument(help="The library's folder.")]


@library.command("add")
def library_add(
    folder: LibraryFolder,
    source: Annotated[Path, Argument(help="The folder of a diagnosis, or a saved intervention.")],
    name: Annotated[str | None, Option(help="By default the source's own.")] = None,
) -> None:
    """Copy an edit, with its diagnostics, into a library."""
    print(f"Added {iv.Library(folder).add(name or source.resolve().stem, source).name} to {folder}")


@library.command("list")
def library_list(folder: LibraryFolder) -> None:
    """Show a library's edits."""
    print(iv.Library(folder))


@library.command("search")
def library_search(
    folder: LibraryFolder,
    examples: Annotated[Path, Argument(help="A task file with a few examples of the new task.")],
    model: Model,
    scoring: Annotated[str, Option(help="exact or loose.")] = "exact",
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Try a library's edits on the examples, and print those that pass."""
    task, entries = Task.from_file(examples, columns=column_map(column)), iv.Library(folder)
    entries.require_entries()
    offers = entries.search(*iv.load_model(model, device=device, dtype=dtype), task, scoring=scoring)
    print("\n".join(map(repr, offers)) or "No edit in the library passes on these examples.")


@app.command()
def study(
    config: Annotated[Path, Argument(help="A TOML file of models and tasks.")],
    out: Annotated[Path | None, Option(help="The study's folder. By default results/ and the file's name.")] = None,
    data: Annotated[Path | None, Option(help="The folder that task files are in. By default the file's own.")] = None,
) -> None:
    """Run many diagnoses, and make tables and figures of them. Run it again to resume."""
    planned, out = read_config(config, data), out or Path("results", config.stem)

    from interv.study.study import FILES, run_config

    if (finished := run_config(planned, out, progress=True)) is None:
        print("This process's episodes are saved. The last process to finish writes the tables.")
    else:
        print(f"{finished}\n\nSaved in {out}: {', '.join(FILES)}")


@app.command()
def calibrate(
    study: Annotated[Path, Argument(help="The folder of a finished study with controlled episodes.")],
    out: Annotated[Path, Option(help="A new JSON file for the calibration.")],
) -> None:
    """Fit the selector's thresholds and predicted recoveries to a study's controlled episodes."""
    require_new(out)
    calibration = iv.Study.load(study).calibrate()
    calibration.save(out)
    for name, threshold in calibration.thresholds.items():
        print(f"{name}: {'no threshold' if threshold is None else f'at least {threshold:.3f}'}")
    print(f"\nFitted to {sum(each['count'] for each in calibration.provenance['episodes'])} episodes. Saved as {out}")


def _task(task: Path, settings: Settings, alpha: float | None, columns: list[str] | None) -> Task:
    if str(task) == BUILT_IN and not task.exists():
        examples = iv.scenes(settings.shots + 4 * settings.queries, alpha=alpha or 0, seed=settings.seed)
    elif alpha is not None:
        raise IntervError(f"--alpha goes with the built-in task, and {task} names a file or folder here. Remove it.")
    else:
        examples = Task.from_file(task, columns=column_map(columns))
    split(examples, shots=settings.shots, queries=settings.queries, seed=settings.seed)  # refuses one that is too small
    return examples


def _target(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def main(arguments: list[str] | None = None) -> None:
    run_command(app, "interv", arguments)
