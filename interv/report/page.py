"""report.html: one file that loads nothing and runs nothing."""

import base64
import io
from dataclasses import asdict

import jinja2
from matplotlib.figure import Figure

from interv.report import verdict
from interv.report.document import examples
from interv.report.plots import by_layer
from interv.tasks.metrics import METRICS
from interv.theory.results import Diagnosis

_FIGURES = {  # diagnostic: (axis label, caption)
    "static_recovery": ("static recovery", "One fixed vector at each site, at scale 1, on {n} validation queries."),
    "conditional_recovery": ("conditional recovery", "A vector predicted from each query, likewise."),
    "sharedness": ("sharedness", "The share of the change's energy that all queries have in common."),
    "predictor_r2": (
        "predictor R²",
        "How well the zero-shot state predicts the rest of the change, on held-out queries.",
    ),
}


def as_html(diagnosis: Diagnosis) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("interv.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["number"] = lambda value, digits=2: "undefined" if value is None else f"{value:.{digits}f}"
    figures = [(by_layer(diagnosis, name, label), caption) for name, (label, caption) in _FIGURES.items()]
    metric, test = METRICS[str(diagnosis.settings.scoring)], diagnosis.splits.test
    return environment.get_template("page.html").render(
        diagnosis=diagnosis,
        verdict=verdict,
        figures=[
            (_embedded(figure), caption.format(n=diagnosis.screening_queries)) for figure, caption in figures if figure
        ],
        queries=examples(diagnosis)["test"],
        answers={
            name: [(text, metric.correct(text, query)) for text, query in zip(texts, test, strict=True)]
            for name, texts in diagnosis.predictions.items()
        },
        settings=diagnosis.environment | asdict(diagnosis.settings),
    )


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
