"""What H2 to H4 say a diagnostic predicts. Diagnostics come from validation or before, and outcomes from test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from interv.study.observation import Observation
from interv.study.resampling import Estimate, estimate, spearman
from interv.study.summaries import count
from interv.study.table import NUMBER, WHOLE, Table


@dataclass(frozen=True)
class Quantity:
    label: str
    of: Callable[[Observation], float | None]


@dataclass(frozen=True)
class Claim:
    hypothesis: str
    diagnostic: Quantity
    outcome: Quantity
    control: Quantity | None = None

    def columns(self, observations: Sequence[Observation]) -> list[list[float | None]]:
        parts = self.diagnostic, self.outcome, self.control
        return [list(map(part.of, observations)) for part in parts if part]

    def correlation(self, observations: Sequence[Observation]) -> Estimate:
        return estimate(spearman, [each.cluster for each in observations], *self.columns(observations))

    def __str__(self) -> str:
        given = f", given {self.control.label}" if self.control else ""
        return f"{self.hypothesis}: {self.diagnostic.label} and {self.outcome.label}{given}"


def _evidence(label: str, name: str) -> Quantity:
    return Quantity(label, lambda each: getattr(each.evidence, name))


def _multi_site_gain(each: Observation) -> float | None:
    local = each.strongest("local")
    return each.advantage(local.replace("local", "multi"), over=local)


_STATIC = Quantity("static recovery", lambda each: each.recovery("local_static"))
_CONDITIONAL = Quantity("conditional gain", lambda each: each.advantage("local_conditional", over="local_static"))

SHAREDNESS = Claim("H2", _evidence("sharedness", "sharedness"), _STATIC)
PREDICTABILITY = Claim("H2", _evidence("predictor R²", "predictor_r2"), _CONDITIONAL)
DISPERSION = Claim(
    "H3",
    _evidence("κ", "kappa"),
    Quantity("multi-site gain", _multi_site_gain),
    Quantity("local recovery", lambda each: each.recovery(each.strongest("local"))),
)
GAP = Claim(
    "H4",
    _evidence("G_add", "g_add"),
    Quantity("routing gain", lambda each: each.advantage("routing", over=each.strongest("local", "multi"))),
    Quantity("additive recovery", lambda each: each.recovery(each.strongest("local", "multi"))),
)
CLAIMS = (
    SHAREDNESS,
    Claim("H2", _evidence("mapping sharedness", "mapping_sharedness"), _STATIC),
    PREDICTABILITY,
    Claim("H2", _evidence("mapping predictor R²", "mapping_predictor_r2"), _CONDITIONAL),
    DISPERSION,
    GAP,
)


def correlations(observations: Sequence[Observation]) -> Table:
    controlled, natural = ([each for each in observations if (each.alpha is None) == kind] for kind in (False, True))
    groups = {"Controlled": controlled, "Natural": natural, "All": observations if controlled and natural else []}
    rows: dict[str, dict[str, Estimate]] = {str(claim): {} for claim in CLAIMS}
    columns: dict[str, str] = {}
    for name, group in groups.items():
        if group:
            columns |= {name: NUMBER, f"{name}, n": WHOLE}
            for claim in CLAIMS:
                found = claim.correlation(group)
                rows[str(claim)] |= {name: found, f"{name}, n": count(found.episodes, group)}
    note = 'Spearman\'s correlation over n episodes. With "given", the partial correlation of the ranks.'
    return Table("Correlations", note, columns, rows)
