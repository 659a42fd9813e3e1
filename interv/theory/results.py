"""What a diagnosis finds."""

from dataclasses import dataclass, field

from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.tasks.format import PromptFormat
from interv.tasks.splits import Splits
from interv.theory.fitting import Recipe
from interv.theory.settings import Settings
from interv.theory.statistics import Accuracy, Interval

EXPLICIT = "explicit"


@dataclass(frozen=True)
class Cost:
    bytes: int
    seconds_per_query: float  # the edit's own arithmetic, on one row
    seconds_to_fit: float  # its search, not counting the traces that all families share


@dataclass(frozen=True)
class Outcome:
    """How an edit did on the test queries."""

    accuracy: Accuracy
    recovery: float | None
    recovery_interval: Interval | None


@dataclass(frozen=True)
class Family(Outcome):
    """A family's best edit on validation, and how it then did on the test queries."""

    recipe: Recipe
    rank: int
    norm: float | None  # None for routing, which injects no vector
    validation_accuracy: Accuracy
    validation_recovery: float | None
    searched_recovery: float | None  # on the half of validation that chose the recipe
    confirmed_recovery: float | None  # on the other half
    cost: Cost
    intervention: Intervention = field(repr=False)

    @property
    def follow_up(self) -> Site | None:
        """Where its vector for the generated tokens is added, if it has one."""
        return self.intervention.follow_up.sites[0] if self.intervention.follow_up else None


@dataclass(frozen=True)
class SiteDiagnostics:
    site: Site
    contrast: str
    norm: float  # of the change, root-mean-square over queries
    rank: int
    effective_rank: float | None
    reconstruction: float | None
    random_reconstruction: float | None  # by a random basis of the same rank
    sharedness: float | None
    predictor_r2: float | None
    static_recovery: float | None  # on the screening queries, at scale 1; None if not tried
    conditional_recovery: float | None
    noise_floor: float | None  # rounding's share of `norm`; None in float32 or better


@dataclass(frozen=True)
class Evidence:
    """The diagnostics of a whole episode. None of them comes from the test queries."""

    # at the site and contrast of the local conditional edit
    effective_rank: float | None
    reconstruction: float | None
    random_reconstruction: float | None
    oracle_recovery: float | None  # on the searched queries
    predictor_r2: float | None
    mapping_predictor_r2: float | None  # at that site, on the paper's contrast
    # of the local static edit
    sharedness: float | None
    mapping_sharedness: float | None
    # of no one site
    kappa: float | None
    g_add: float | None


@dataclass(frozen=True)
class Selection:
    family: str  # the final pick
    reason: str
    rule: str  # the rule's own pick; "explicit" if it abstains
    candidates: list[str]  # the families that the diagnostics admit
    predicted: dict[str, float]  # recovery, by family


@dataclass(frozen=True)
class Recommendation:
    family: str  # "explicit" on abstaining
    reason: str  # "reached_target", "most_accurate", "missed_target", "no_gain" or, without confirmation, "rule"
    accuracy: Accuracy
    recovery: float | None
    recovery_interval: Interval | None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Accuracies and recoveries are on the test split unless their name says validation."""

    task: str
    environment: dict[str, str]
    settings: Settings
    format: PromptFormat
    splits: Splits
    accuracy: dict[str, Accuracy]  # zero_shot and explicit
    validation_accuracy: dict[str, Accuracy]
    families: dict[str, Family]
    controls: dict[str, Outcome]  # oracle, shuffled, random; with a follow-up, edit_alone and follow_up_alone too
    recommendation: Recommendation
    selection: Selection
    evidence: Evidence
    diagnostics: list[SiteDiagnostics]
    screening_queries: int  # of the searched half of validation
    confirming_queries: int  # the other half
    prompt_bytes: int  # the demonstrations' keys and values
    support: dict[Site, float]  # the recoveries behind kappa, on the searched queries
    kappa: float | None
    strongest: str  # the family that is most accurate on validation
    strongest_additive: str  # the same without routing, which the next two describe
    fit_add: float | None
    g_add: float | None
    length_mismatch: list[int]
    prompts: dict[str, str]  # the first test query, zero_shot and explicit
    predictions: dict[str, list[str]]  # the test answers of zero_shot, explicit, each family and each control
    seconds: dict[str, float]

    @property
    def intervention(self) -> Intervention | None:
        """The recommended edit, or None on abstaining."""
        family = self.families.get(self.recommendation.family)
        return family.intervention if family else None
