"""report.json. docs/formats.md lists its fields."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from interv.report.verdict import headline
from interv.tasks.example import Example
from interv.theory.results import Diagnosis, Family, Outcome
from interv.theory.statistics import Accuracy

FORMAT_VERSION = 1


def as_json(diagnosis: Diagnosis) -> str:
    return json.dumps(as_document(diagnosis), indent=1, ensure_ascii=False)


def as_document(diagnosis: Diagnosis) -> dict[str, Any]:
    advice = diagnosis.recommendation
    document = {
        "format_version": FORMAT_VERSION,
        "task": diagnosis.task,
        "verdict": headline(diagnosis),
        "recommendation": vars(advice) | _accuracy(advice.accuracy),
        "selection": {name: getattr(diagnosis.selection, name) for name in ("rule", "candidates", "predicted")},
        "evidence": asdict(diagnosis.evidence),
        **_baselines(diagnosis.accuracy),
        "validation": _baselines(diagnosis.validation_accuracy),
        "families": {name: _family(family) for name, family in diagnosis.families.items()},
        "controls": {name: _outcome(control) for name, control in diagnosis.controls.items()},
        "support": {site.name: recovery for site, recovery in diagnosis.support.items()},
        "kappa": diagnosis.kappa,
        "strongest": diagnosis.strongest,
        "strongest_additive": diagnosis.strongest_additive,
        "fit_add": diagnosis.fit_add,
        "g_add": diagnosis.g_add,
        "length_mismatch": diagnosis.length_mismatch,
        "settings": asdict(diagnosis.settings),
        "prompt": asdict(diagnosis.format),
        "environment": diagnosis.environment,
        "seconds": diagnosis.seconds,
        "diagnostics": [vars(row) | {"site": row.site.name} for row in diagnosis.diagnostics],
        "screening_queries": diagnosis.screening_queries,
        "confirming_queries": diagnosis.confirming_queries,
        "prompt_bytes": diagnosis.prompt_bytes,
        "splits": examples(diagnosis),
        "predictions": diagnosis.predictions,
    }
    # Python writes NaN and Infinity, which other readers refuse. Reading them back as null is the shortest way out.
    return json.loads(json.dumps(document), parse_constant=lambda _: None)


def _accuracy(accuracy: Accuracy) -> dict[str, Any]:
    return {"accuracy": accuracy.value, "accuracy_interval": accuracy.interval, "n": accuracy.n}


def _baselines(accuracies: dict[str, Accuracy]) -> dict[str, Any]:
    return {
        "accuracy": {name: each.value for name, each in accuracies.items()},
        "accuracy_interval": {name: each.interval for name, each in accuracies.items()},
        "n": accuracies["zero_shot"].n,
    }


def _outcome(outcome: Outcome) -> dict[str, Any]:
    return _accuracy(outcome.accuracy) | {"recovery": outcome.recovery, "recovery_interval": outcome.recovery_interval}


def _family(family: Family) -> dict[str, Any]:
    return {
        **_outcome(family),
        "validation": _accuracy(family.validation_accuracy) | {"recovery": family.validation_recovery},
        "searched_recovery": family.searched_recovery,
        "confirmed_recovery": family.confirmed_recovery,
        **vars(family.recipe),
        "sites": [site.name for site in family.recipe.sites],
        "follow_up": family.follow_up and family.follow_up.name,
        "rank": family.rank,
        "norm": family.norm,
        "cost": asdict(family.cost),
    }


def examples(diagnosis: Diagnosis) -> dict[str, list[dict[str, str]]]:
    """The examples by split. Images are named from their common folder, which a published report keeps private."""
    splits: dict[str, list[Example]] = vars(diagnosis.splits)
    files = {
        e.image: Path(e.image).absolute() for part in splits.values() for e in part if isinstance(e.image, str | Path)
    }
    root = os.path.commonpath([path.parent for path in files.values()]) if files else ""

    def entry(example: Example) -> dict[str, str]:
        fields = {"input": example.input, "output": example.output}
        if isinstance(example.image, str | Path):
            fields["image"] = files[example.image].relative_to(root).as_posix()
        return fields

    return {name: list(map(entry, part)) for name, part in splits.items()}
