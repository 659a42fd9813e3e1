"""The `cora` command. Torch is imported only once the arguments and the files have passed."""

import io
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import interv as iv
import retrieval as rt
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
from interv.report.folder import require_writable
from retrieval.cora.settings import METHODS, VARIANTS, Settings, read_value
from retrieval.cora.storage import require_place
from retrieval.evaluation.presets import MAX_TOKENS, PRESETS, find_preset
from retrieval.retriever import Hit, K, whole

app = command("Pick each query's demonstrations from a pool of labelled examples.")

Examples = Annotated[Path, Argument(help="A task file, or a folder of class folders.")]
Folder = Annotated[Path, Argument(help="The folder of an index.")]
SameEncoder = Annotated[str | None, Option(help="Where the index's encoder is now. By default where it was.")]
Truncate = Annotated[bool, Option(help="Go by the beginning of a text that is too long for the encoder.")]
_PICTURES = (".png", ".svg", ".pdf")


@app.command()
def build(
    pool: Examples,
    out: Annotated[Path, Option(help="The folder for the index. An index that is there is replaced.")],
    encoder: Annotated[
        str | None, Option(help="A model's name or folder. By default BERT, or for images SigLIP.")
    ] = None,
    method: Annotated[str, Option(help=" or ".join(METHODS) + ".")] = Settings.method,
    rank: Annotated[int, Option(help="Dimensions of the space.")] = Settings.rank,
    layers: Annotated[str, Option(help="cka, final, lower, middle, upper, or numbers such as 2,5,9.")] = "cka",
    layer_count: Annotated[int, Option(help="How many layers to choose.")] = Settings.layer_count,
    calibration: Annotated[int, Option(help="Inputs that the layers are chosen on.")] = Settings.calibration,
    ridge: Annotated[float, Option(help="The paper's λ.")] = Settings.ridge,
    conditioning: Annotated[bool, Option(help="Use the pool's outputs.")] = True,
    variant: Annotated[str | None, Option(help=f"For images: {', '.join(VARIANTS)}.")] = None,
    truncate: Truncate = False,
    approximate: Annotated[bool, Option(help="Search with a FAISS graph.")] = False,
    energy: Annotated[bool, Option(help="Measure the retained energy.")] = False,
    spill: Annotated[bool, Option(help="Keep features in a temporary file, or else encode twice.")] = True,
    plot: Annotated[Path | None, Option(help="A new .png, .svg or .pdf of the CKA matrix and the layers.")] = None,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Build a CoRA index, or CoRA-M if the examples have images."""
    settings = Settings(
        method=method,
        rank=rank,
        layers=read_value(layers),
        layer_count=layer_count,
        calibration=calibration,
        ridge=ridge,
        conditioning=conditioning,
        variant=variant,
        truncate=truncate,
        approximate=approximate,
        energy=energy,
        spill=spill,
    )
    examples = iv.Task.from_file(pool, columns=column_map(column))
    require_place(out)
    if plot:
        require_new(plot)
        if plot.suffix.lower() not in _PICTURES:
            raise IntervError(f"{plot} is not a kind of picture that can be written. Use {', '.join(_PICTURES)}.")
        if layers != "cka" or len({example.input for example in examples}) < 2:
            raise IntervError("--plot shows how CKA chose the layers, so it needs --layers cka and texts that differ.")

    from retrieval.encoder import default_encoder

    name = encoder or default_encoder(images=any(example.image is not None for example in examples))
    index = rt.CoRA.fit(examples, encoder=rt.Encoder.load(name, device=device, dtype=dtype), **vars(settings))
    index.save(out)
    print(f"{index}\nSaved in {out}")
    for basis, share in (index.retained_energy or {}).items():
        print(f"Retained energy, {basis}: {'undefined' if share is None else f'{share:.3f}'}")
    if plot:
        index.plot().savefig(picture := io.BytesIO(), format=plot.suffix[1:].lower(), dpi=150)
        write_atomically(plot, picture.getvalue())


@app.command()
def add(
    index: Folder,
    examples: Examples,
    encoder: SameEncoder = None,
    truncate: Truncate = False,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Add examples to an index, without encoding the old ones again."""
    new = iv.Task.from_file(examples, columns=column_map(column))
    require_place(index)
    loaded = rt.CoRA.load(index, encoder, truncate=truncate, device=device, dtype=dtype)
    loaded.add(new)
    loaded.save(index)
    print(f"{loaded}\nSaved in {index}")


@app.command()
def search(
    index: Folder,
    queries: Annotated[
        Path | None, Argument(help="A task file, which needs no outputs, or a folder of images.")
    ] = None,
    query: Annotated[list[str] | None, Option(help="An input, instead of a file. Repeatable.")] = None,
    image: Annotated[Path | None, Option(help="An image to search with, instead of a file.")] = None,
    k: Annotated[int, Option("--k", "-k", help="Examples for each query.")] = K,
    exclude_self: Annotated[bool, Option(help="Leave out examples with the query's own input and image.")] = False,
    out: Annotated[Path | None, Option(help="A new JSON Lines file, instead of printing.")] = None,
    encoder: SameEncoder = None,
    truncate: Truncate = False,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Find each query's best examples, the best first."""
    wanted, k = read_queries(queries, query, image, column), whole("k", k)
    if out:
        require_new(out)
    found = rt.CoRA.load(index, encoder, truncate=truncate, device=device, dtype=dtype).search(
        wanted, k, exclude_self=exclude_self
    )

    def fields(example: iv.Example) -> dict[str, str]:
        return {"input": example.input} | ({"image": str(example.image)} if isinstance(example.image, Path) else {})

    def entry(hit: Hit) -> dict[str, object]:
        return {"id": hit.id, "score": hit.score, **fields(hit.example), "output": hit.example.output}

    if out:
        rows = [fields(each) | {"hits": list(map(entry, hits))} for each, hits in zip(wanted, found, strict=True)]
        write_atomically(out, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
        print(f"Saved as {out}")
        return
    for each, hits in zip(wanted, found, strict=True):
        print(*map(repr, filter(None, fields(each).values())))
        for hit in hits:
            shown = " ".join(map(repr, filter(None, fields(hit.example).values())))
            print(f"  {hit.score:6.3f} {hit.id:6d}  {shown} -> {hit.example.output!r}")


@app.command()
def compare(
    pool: Examples,
    queries: Annotated[Path, Argument(help="Other examples, with their outputs, to score on.")],
    model: Annotated[str, Option(help="The model that answers: a Hugging Face name, or a folder.")],
    out: Annotated[Path | None, Option(help="A folder for the table and every answer.")] = None,
    retriever: Annotated[
        list[str] | None, Option(help="Such as bm25 or cora:method=paper. Repeatable; the first is the reference.")
    ] = None,
    k: Annotated[list[int] | None, Option("--k", "-k", help=f"Shots; by default {K}. Repeat it for a sweep.")] = None,
    preset: Annotated[str | None, Option(help=f"A benchmark's template and metric: {', '.join(PRESETS)}.")] = None,
    metric: Annotated[str | None, Option(help="accuracy, exact, loose, words, vqa or cider.")] = None,
    template: Annotated[str | None, Option(help=r"Such as 'Q: {input}\nA: {output}\n\n', or 'chat'.")] = None,
    max_tokens: Annotated[int, Option(help="The budget for a prompt. Whole demonstrations are dropped.")] = MAX_TOKENS,
    max_new_tokens: Annotated[int | None, Option(help="By default a little over the pool's longest output.")] = None,
    image_size: Annotated[int | None, Option(help="In pixels, for the model that answers.")] = None,
    truncate: Truncate = False,
    column: Columns = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Score a model with each retriever's demonstrations."""
    examples, tests = (iv.Task.from_file(path, columns=column_map(column)) for path in (pool, queries))
    find_preset(preset)
    if out:
        require_writable(out)

    from retrieval.evaluation.running import plans

    plans(retriever or None, images=False, truncate=truncate)  # refuses a wrong name before the model loads
    result = rt.compare(
        *iv.load_model(model, device=device, dtype=dtype),
        examples,
        tests,
        retrievers=retriever or None,
        k=k or K,
        preset=preset,
        metric=metric,
        template=template and unescaped(template),
        max_tokens=max_tokens,
        max_new_tokens=max_new_tokens,
        image_size=image_size,
        truncate=truncate,
    )
    print(result)
    if out:
        result.save(out)
        print(f"\nSaved in {out}")


def main(arguments: list[str] | None = None) -> None:
    run_command(app, "cora", arguments)
