"""The `interv` command. Torch is imported only once the arguments and the task file have passed."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
from interv.theory.settings import BEST, Settings

BUILT_IN = "scenes"

app = command("Find out whether an edit to a model's activations can replace its demonstrations.")


@app.command()
def diagnose(
    task: Annotated[
        Path, Argument(help=f"A task file, a folder of class folders, or '{BUILT_IN}' for the built-in task.")
    ],
    model: Annotated[str, Option(help="A Hugging Face model name, or a model folder.")],
    out: Annotated[Path, Option(help="The folder for the report and the intervention.")],
    shots: Annotated[int, Option(help="Demonstrations.")] = Settings.shots,
    seed: Annotated[int, Option(help="Draws the demonstrations and the splits.")] = Settings.seed,
    queries: Annotated[int, Option(help="The most queries in each of the four splits.")] = Settings.queries,
    target: Annotated[str, Option(help=f"The recovery to reach, or '{BEST}' for the most accurate edit.")] = str(
        Settings.target
    ),
    confirm: Annotated[
        bool, Option(help="Check the rule's pick on validation queries that the search did not see.")
    ] = True,
    calibration: Annotated[Path | None, Option(help="A file from interv calibrate, instead of interv's own.")] = None,
    template: Annotated[str | None, Option(help=r"Such as 'Q: {input}\nA: {output}\n\n', or 'chat'.")] = None,
    scoring: Annotated[str | None, Option(help="exact (the default), loose or options.")] = None,
    protocol: Annotated[str, Option(help="default or paper.")] = Settings.protocol,
    counterfactuals: Annotated[
        int, Option(help="Sets of demonstrations with swapped outputs.")
    ] = Settings.counterfactuals,
    image_size: Annotated[int | None, Option(help="In pixels. By default the encoder's own.")] = None,
    tiling: Annotated[bool, Option(help="Let the processor cut images into tiles.")] = False,
    alpha: Annotated[
        float | None, Option(help=f"For '{BUILT_IN}': the share of queries that ask for the shape.")
    ] = None,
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
    if str(task) == BUILT_IN and not task.exists():
        examples = iv.scenes(shots + 4 * queries, alpha=alpha or 0, seed=seed)
    elif alpha is not None:
        raise IntervError(f"--alpha goes with the built-in task, and {task} names a file or folder here. Remove it.")
    else:
        examples = iv.Task.from_file(task, columns=column_map(column))
    split(examples, shots=shots, queries=queries, seed=seed)  # refuses a task that is too small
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


def _target(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def main(arguments: list[str] | None = None) -> None:
    run_command(app, "interv", arguments)
