"""One episode from traces to a recommendation. The test queries are run last, after every choice is made."""

from dataclasses import replace
from importlib.metadata import version

import torch

from interv.engine.engine import Engine
from interv.hooks.identity import ModelIdentity
from interv.tasks.splits import group_key
from interv.theory import statistics
from interv.theory.cost import seconds_per_query
from interv.theory.diagnostics import dispersion
from interv.theory.profile import evidence, rounding_noise, site_profile
from interv.theory.results import EXPLICIT, Cost, Diagnosis, Family, Outcome, Recommendation
from interv.theory.rule import Calibration
from interv.theory.run import Run, searching
from interv.theory.search import ROUTING, screening_size
from interv.theory.selection import Standing, select

_NOISE_QUERIES = 8


def run_episode(run: Run, calibration: Calibration) -> Diagnosis:
    episode, stages, splits, settings, engine = run.episode, run.stages, run.splits, run.settings, run.engine
    with stages.stage(f"Tracing {len(splits.queries) - len(splits.test)} queries"):
        run.trace()
    best = run.choose()
    marks = dict(zip(best, run.validate([trial.recipe for trial in best.values()]), strict=True))
    by_merit = sorted(best, key=lambda name: replace(best[name], correct=marks[name]).merit, reverse=True)
    edits = {name: run.fitter.build(trial.recipe) for name, trial in best.items()}
    for edit in edits.values():
        edit.identity, edit.format = ModelIdentity.of(engine.anatomy), episode.prompter.format
    half = len(run.searched)
    standings = {
        name: Standing(
            edits[name].nbytes,
            run.recovery(marks[name]),
            run.recovery(marks[name][:half]),
            run.recovery(marks[name][half:], half),
        )
        for name in by_merit
    }

    with stages.stage("Computing diagnostics"):
        sample = run.write(splits.demos, splits.estimation[:_NOISE_QUERIES])
        noise = rounding_noise(engine, sample, run.sites, seed=settings.seed)
        diagnostics = site_profile(run.fitter, run.sites, run.protocol.predictors[0], run.screened_recovery, noise)
        support = run.support()
        # Fit is measured at the last prompt token, which a follow-up does not reach.
        additive = next(name for name in by_merit if name != ROUTING)
        (alone,) = run.validate([replace(best[additive].recipe, follow_up=False)])
        fit_add, recovery_add = run.additive_fit(edits[additive]), run.recovery(alone)
        found = evidence(
            diagnostics,
            best["local_static"].recipe,
            best["local_conditional"].recipe,
            oracle_recovery=run.oracle_recovery(best["local_conditional"].recipe),
            kappa=dispersion(torch.tensor(list(support.values()))),
            g_add=None if fit_add is None or recovery_add is None else fit_add - recovery_add,
        )
    selection = select(found, standings, calibration, target=settings.target, confirm=settings.confirm)
    chosen, reason = selection.family, selection.reason

    with stages.stage(f"Answering {len(splits.test)} test queries"):
        checks = run.controls(best["local_conditional"].recipe)
        checks |= run.halves(best[chosen if chosen in best else by_merit[0]].recipe)
        answers = engine.answer(run.write([], splits.test), [None, *edits.values(), *checks.values()])
        answers[1:1] = engine.answer(run.write(splits.demos, splits.test), [None])
        predictions = dict(zip(["zero_shot", EXPLICIT, *edits, *checks], answers, strict=True))

    correct = {name: list(map(run.metric.correct, texts, splits.test)) for name, texts in predictions.items()}
    contexts = ("zero_shot", EXPLICIT)
    baselines = correct["zero_shot"], correct[EXPLICIT]
    clusters, validation_clusters = ([group_key(query) for query in part] for part in (splits.test, run.validation))

    def outcome(name: str) -> Outcome:
        return Outcome(
            statistics.accuracy(correct[name], clusters),
            statistics.recovery(correct[name], *baselines),
            statistics.recovery_interval(correct[name], *baselines, clusters, seed=settings.seed),
        )

    keys = run.traces.own_keys.shape[1]
    families = {
        name: Family(
            **vars(outcome(name)),
            recipe=best[name].recipe,
            rank=getattr(edit, "rank", 0),
            norm=None if name == ROUTING else run.fitter.norm(edit),
            validation_accuracy=statistics.accuracy(marks[name], validation_clusters),
            validation_recovery=standings[name].recovery,
            searched_recovery=standings[name].searched,
            confirmed_recovery=standings[name].confirmed,
            cost=Cost(edit.nbytes, seconds_per_query(edit, engine.anatomy, keys), stages.seconds[searching(name)]),
            intervention=edit,
        )
        for name, edit in edits.items()
    }
    accuracy = {name: statistics.accuracy(correct[name], clusters) for name in contexts}
    return Diagnosis(
        task=episode.task,
        environment=_environment(engine),
        settings=settings,
        format=episode.prompter.format,
        splits=splits,
        accuracy=accuracy,
        validation_accuracy={
            name: statistics.accuracy(each, validation_clusters)
            for name, each in zip(contexts, run.baselines, strict=True)
        },
        families=families,
        controls={name: outcome(name) for name in checks},
        recommendation=Recommendation(
            chosen,
            reason,
            families[chosen].accuracy if chosen in families else accuracy[EXPLICIT],
            None if reason == "no_gain" else statistics.recovery(correct[chosen], *baselines),
            families[chosen].recovery_interval if chosen in families else None,
        ),
        selection=selection,
        evidence=found,
        diagnostics=diagnostics,
        screening_queries=screening_size(half),
        confirming_queries=len(run.confirming),
        prompt_bytes=run.prompt_bytes(),
        support=support,
        kappa=found.kappa,
        strongest=by_merit[0],
        strongest_additive=additive,
        fit_add=fit_add,
        g_add=found.g_add,
        length_mismatch=run.traces.length_mismatch,
        prompts={
            name: episode.prompter.text(demos, splits.test[0])
            for name, demos in zip(contexts, ([], splits.demos), strict=True)
        },
        predictions=predictions,
        seconds=dict(stages.seconds),
    )


def _environment(engine: Engine) -> dict[str, str]:
    model = engine.anatomy.model
    return {
        "model": model.config.name_or_path or type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(engine.anatomy.device),
        **{package: version(package) for package in ("interv", "torch", "transformers")},
    }
