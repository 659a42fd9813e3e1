"""Fitting the selector's rule to controlled episodes. Outcomes come from confirming queries, never from test."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.stats import mannwhitneyu

from interv.errors import IntervError
from interv.study.observation import Observation
from interv.study.resampling import complete
from interv.theory.rule import REQUIRED, Calibration, Scale
from interv.theory.search import FAMILIES

LEAST_EPISODES = 10
_CHANCE = 0.05


def threshold(values: Sequence[float | None], wanted: Sequence[float]) -> float | None:
    """The cut that best puts the wanted episodes above it, and of equals the lowest.

    None unless they lie higher than chance would put them, and the cut beats both admitting all and admitting none.
    """
    _, (known, labels) = complete([values, wanted])
    above, below, distinct = known[labels == 1], known[labels == 0], np.unique(known)
    if not (len(above) and len(below)) or not mannwhitneyu(above, below, alternative="greater").pvalue < _CHANCE:
        return None
    cuts = (distinct[1:] + distinct[:-1]) / 2
    right = [((known >= cut) == labels).sum() for cut in cuts]
    return float(cuts[np.argmax(right)]) if max(right) > max(len(above), len(below)) else None


def fit_rule(observations: Sequence[Observation], target: float, provenance: dict[str, Any]) -> Calibration:
    group = [
        each for each in observations if each.alpha is not None and each.validation["routing"].confirmed is not None
    ]
    if len(group) < LEAST_EPISODES:
        raise IntervError(
            f"A calibration needs {LEAST_EPISODES} controlled episodes in which the demonstrations gain 5 points, and "
            f"this study has {len(group)}. Add episodes to a task with alphas."
        )
    recovery = {family: np.array([each.validation[family].confirmed for each in group]) for family in FAMILIES}

    def best(*words: str) -> np.ndarray:
        return np.max([recovery[family] for family in FAMILIES if any(word in family for word in words)], axis=0)

    def column(name: str) -> list[float | None]:
        return [getattr(each.evidence, name) for each in group]

    wanted = {
        "reconstruction": best(*FAMILIES) >= target,
        "oracle_recovery": best(*FAMILIES) >= target,
        "sharedness": best("static") >= target,
        "predictor_r2": best("conditional") >= target,
        "kappa": best("multi") >= target,
        "g_add": best("routing") >= target,
    }
    # An edit can beat weak demonstrations many times over, and one such episode would otherwise decide the fit.
    ceiling = max(1, target)
    names = dict.fromkeys(name for family in FAMILIES for name in REQUIRED[family])
    known = {name: np.minimum(complete([column(name)])[1][0], ceiling) for name in names}
    scales = {name: Scale(*map(float, (v.min(), v.mean(), v.max()))) for name, v in known.items() if len(v)}
    outcomes = {family: values.clip(0, ceiling) for family, values in recovery.items()}

    def slopes(family: str) -> dict[str, float]:
        """The hypotheses say that none is negative. Left free, they follow accidents of the controlled family."""
        own = [name for name in REQUIRED[family] if name in scales]
        offsets = np.array([list(map(scales[name].offset, column(name))) for name in own]).T
        fitted = nnls(offsets, outcomes[family] - outcomes[family].mean())[0]
        return dict.fromkeys(scales, 0.0) | dict(zip(own, fitted.tolist(), strict=True))

    counts = Counter((each.model, each.task) for each in group)
    return Calibration(
        thresholds={name: threshold(column(name), labels.tolist()) for name, labels in wanted.items()},
        scales=scales,
        means={family: float(values.mean()) for family, values in outcomes.items()},
        slopes={family: slopes(family) for family in FAMILIES},
        provenance=provenance
        | {
            "target": target,
            "episodes": [{"model": model, "task": task, "count": n} for (model, task), n in counts.items()],
            "alphas": sorted({each.alpha or 0 for each in group}),
            "seeds": sorted({each.seed for each in group}),
        },
    )
