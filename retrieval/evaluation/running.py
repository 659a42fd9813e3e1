"""`compare`: retrieve, write the prompts within a budget, answer, and score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from torch import nn

from interv.engine.engine import Engine
from interv.engine.setup import require_queries
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.progress import Stages
from interv.tasks.example import Example
from interv.tasks.format import PromptFormat
from interv.tasks.prompts import Prompt, default_template
from interv.tasks.scores import SCORES, Score
from interv.tasks.splits import group_key
from interv.tasks.task import as_examples
from retrieval.catalog import Plan
from retrieval.encoder import Encoder, as_encoder
from retrieval.evaluation.comparison import Comparison, Trial
from retrieval.evaluation.presets import MAX_TOKENS, find_preset
from retrieval.evaluation.protocol import settle_metric, settle_prompter, without_queries
from retrieval.pool import Pool
from retrieval.retriever import K, Retriever, whole

DEFAULT = ("cora", "cora:method=paper", "random")
_BATCH_TOKENS = 4096  # prompts share no prefix, so a smaller batch would decode few answers at a time

Retrievers = Iterable[str] | Mapping[str, str | Mapping[str, Any]]


def plans(retrievers: Retrievers | None, *, images: bool, truncate: bool) -> dict[str, Plan]:
    if retrievers is None:
        retrievers = [*DEFAULT, *(["rices-image"] if images else ["bm25", "bert"])]
    if isinstance(retrievers, str) or not (
        named := retrievers if isinstance(retrievers, Mapping) else {r: r for r in retrievers}
    ):
        raise IntervError('retrievers is a list of one or more, such as ["cora", "bm25"].')
    found = {}
    for name, given in named.items():
        if isinstance(given, str):
            plan = Plan.parse(given)
        else:
            plan = Plan(given.get("retriever", name), {key: v for key, v in given.items() if key != "retriever"})
        cut = truncate and "truncate" in plan.known
        found[name] = replace(plan, options={"truncate": True} | plan.options) if cut else plan
    return found


def compare(
    model: nn.Module,
    processor: Any,
    pool: Iterable[Example],
    queries: Iterable[Example],
    *,
    retrievers: Retrievers | None = None,
    k: int | Sequence[int] = K,
    preset: str | None = None,
    metric: str | None = None,
    template: str | None = None,
    max_tokens: int = MAX_TOKENS,
    max_new_tokens: int | None = None,
    image_size: int | None = None,
    truncate: bool = False,
    answers: bool = True,
    progress: bool = True,
) -> Comparison:
    """Score the model on the queries with each retriever's demonstrations. docs/comparing.md describes the options."""
    examples, asked = as_examples(pool, "The pool"), require_queries(queries)
    if chosen := find_preset(preset):
        examples, asked = (list(map(chosen.rewrite, part)) for part in (examples, asked))
        metric, template = metric or chosen.metric, template or chosen.template
    sizes = list(dict.fromkeys(whole("k", each, least=0) for each in (k if isinstance(k, Iterable) else [k]))) or [K]
    whole_pool, tests, stages = Pool.labelled(examples), Pool.labelled(asked), Stages(shown=progress)
    planned = plans(retrievers, images=whole_pool.has_images, truncate=truncate)
    unseen = whole_pool.take(kept := without_queries(examples, asked))
    metric, config = settle_metric(metric, asked), Anatomy(model).model.config
    format = PromptFormat(template=template or default_template(config), image_size=image_size)
    prompter = settle_prompter(
        config, processor, format, unseen.examples, asked, metric=metric, max_new_tokens=max_new_tokens
    )
    engine = Engine(model, prompter, batch_tokens=_BATCH_TOKENS, tick=lambda done: stages.advance(done))
    engine.require_head()
    write = partial(prompter.within, tokens=whole("max_tokens", max_tokens), room=prompter.format.max_new_tokens)
    for query in asked:
        write([], query)

    marker, trials = _Marker(engine, SCORES[metric], answers=answers), []
    found, built = _retrieve(planned, unseen, tests, sizes, stages, engine)
    for (name, size), rankings in found.items():
        with stages.stage(f"Answering with {name}, k = {size}"):
            orders = [kept[ranking[::-1]].tolist() for ranking in rankings]
            written = [write([examples[row] for row in rows], query) for rows, query in zip(orders, asked, strict=True)]
            demos = [rows[len(rows) - shots :] for rows, (_, shots) in zip(orders, written, strict=True)]
            trials.append(Trial(name, size, *marker.mark([prompt for prompt, _ in written], demos), demos))
    groups = dict[Any, int]()
    settings = {
        "model": config.name_or_path,
        "dtype": str(engine.anatomy.model.dtype).removeprefix("torch."),
        "pool": len(examples),
        "removed": len(examples) - len(kept),
        "preset": preset,
        "max_tokens": int(max_tokens),
        "prompt": asdict(prompter.format) | {"options": list(prompter.format.options)},
        "retrievers": built,
        "versions": {package: version(package) for package in ("interv", "torch", "transformers")},
    }
    return Comparison(trials, metric, [groups.setdefault(group_key(query), len(groups)) for query in asked], settings)


def _retrieve(
    planned: dict[str, Plan], pool: Pool, queries: Pool, sizes: list[int], stages: Stages, engine: Engine
) -> tuple[dict[tuple[str, int], list[list[int]]], dict[str, dict[str, str]]]:
    """The rankings by retriever and k, and what each retriever was."""

    @cache
    def shared(encoder: Any) -> Encoder:
        return as_encoder(encoder, remember=True)

    def built_on(plan: Plan, pool: Pool, stages: Stages) -> Retriever:
        """A retriever that learns from a model's feedback gets the one that answers, in its prompt format."""
        lent = {"template": engine.prompter.format.template} if "model" in plan.options else {"model": engine}
        options = (lent if "model" in plan.known else {}) | plan.options
        return replace(plan, options=options).build(pool, stages, shared)

    for plan in planned.values():  # on one example, so that the last one's mistakes do not wait for the first's work
        rehearsed = built_on(plan, pool.take(pool.by_length()[:1]), Stages(shown=False))
        rehearsed.check(pool + queries)
    found, built = {}, {}
    for name, plan in planned.items():
        stages.say(f"Retrieving with {name}")
        retriever = built_on(plan, pool, stages)
        known = {part: getattr(retriever, part) for part in ("encoder", "layers") if hasattr(retriever, part)}
        built[name] = {key: str(value) for key, value in ({"retriever": plan.name} | plan.options | known).items()}
        for size in sizes:  # DPP's best few are not the first of its best many
            found[name, size] = retriever.search(queries.examples, size).ids.tolist() if size else [[]] * len(queries)
    return found, built


class _Marker:
    """A prompt that several retrievers arrive at is answered once."""

    def __init__(self, engine: Engine, score: Score, *, answers: bool) -> None:
        self.engine, self.score, self.match = engine, score, None if answers else score.match
        self.seen: dict[tuple[int, ...], Any] = {}

    def mark(self, prompts: list[Prompt], demos: list[list[int]]) -> tuple[list[float], list[str] | None]:
        keys = [(number, *rows) for number, rows in enumerate(demos)]
        if new := {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self.seen}:
            if self.match:
                found = self.engine.grade(list(new.values()), [None], self.match).correct[0].float().tolist()
            else:
                found = self.engine.answer(list(new.values()), [None])[0]
            self.seen.update(zip(new, found, strict=True))
        found = [self.seen[key] for key in keys]
        return (found, None) if self.match else (self.score.of(found, [prompt.query for prompt in prompts]), found)
