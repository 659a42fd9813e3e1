"""Task vectors (Hendel et al., 2023): the state of a dummy query under demonstrations replaces the real one's."""

from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab


def fit(lab: Lab, *, dummies: int = 2) -> Intervention:
    vectors = lab.means(lab.sites("resid"), lab.write(lab.demos, lab.estimation[:dummies]))
    timings = lab.tried("last", "answer")
    return lab.best(Static({site: v}, at=at, operation="replace") for at in timings for site, v in vectors.items())
