"""Episodes with made-up figures, and a rule with round numbers."""

from dataclasses import replace

import interv as iv
from interv.study.observation import Observation, Score
from interv.theory.results import Evidence
from interv.theory.rule import REQUIRED, Scale
from interv.theory.search import FAMILIES
from interv.theory.selection import Standing

BYTES = dict(zip(FAMILIES, (1000, 5000, 2000, 6000, 4000), strict=True))
THRESHOLDS = {name: 0.5 for required in REQUIRED.values() for name in required}


def evidence(**values):
    return Evidence(**dict.fromkeys(Evidence.__annotations__, 1.0) | values)


def rule(**means):
    """It predicts a family's entry in `means`, or else the oracle's recovery."""
    slopes = {family: {"oracle_recovery": float(family not in means)} for family in FAMILIES}
    means = dict.fromkeys(FAMILIES, 0.5) | means
    return iv.Calibration(THRESHOLDS, {"oracle_recovery": Scale(0, 0.5, 1)}, means, slopes, {})


def standings(confirmed, searched=None):
    """Each argument has a recovery for each family."""
    pairs = zip(FAMILIES, searched or confirmed, confirmed, strict=True)
    found = {name: Standing(BYTES[name], (one + other) / 2, one, other) for name, one, other in pairs}
    return dict(sorted(found.items(), key=lambda item: -item[1].recovery))


def observation(seed, recoveries, *, alpha=None, task="task", gain=0.5, validation=None, **diagnostics):
    """Zero-shot scores 0.1. The oracle recovers 1, the shuffled control 0.25 and the random one 0."""
    runs = {"zero_shot": 0, "explicit": 1} | dict(zip(FAMILIES, recoveries, strict=True))
    runs |= {"oracle": 1, "shuffled": 0.25, "random": 0}
    test = {name: Score(0.1 + gain * value, (0, 1), value, (value - 1, value + 1)) for name, value in runs.items()}
    if gain < 0.05:
        test = {name: replace(score, recovery=None, recovery_interval=None) for name, score in test.items()}
    found = standings(validation or recoveries)
    return Observation(f"key{seed}", "model", task, alpha, seed, 40, test, found, [], 100_000, evidence(**diagnostics))


def study(observations):
    return iv.Study(list(observations), 0.65, rule(), {})
