"""The templates and metrics of the paper's benchmarks. The text templates are those of Ye et al. (2023)."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from interv.errors import IntervError
from interv.tasks.example import Example

MAX_TOKENS = 1600  # in a prompt
_CHOICE = re.compile(r"^([a-z]): (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Preset:
    template: str | None  # None: the model's own default
    metric: str
    rewrite: Callable[[Example], Example] = lambda example: example


def _pair(first: str, second: str, question: str) -> Callable[[Example], Example]:
    def rewrite(example: Example) -> Example:
        if not (found := re.fullmatch(f"{first}: (.*)\n{second}: (.*)", example.input, re.DOTALL)):
            raise IntervError(f'{example.where}: this preset needs two lines, "{first}: ..." and "{second}: ...".')
        return replace(example, input=question.format(*found.groups()))

    return rewrite


def _choices(example: Example) -> Example:
    """Lettered lines at the end of the input become options, and a letter as the output becomes its line."""
    if example.options:
        return example
    if example.output not in (choices := dict(_CHOICE.findall(example.input))):
        raise IntervError(
            f'{example.where}: this preset needs options, or lines such as "a: ..." and a letter as output.'
        )
    question = _CHOICE.sub("", example.input).strip()
    return replace(example, input=question, output=choices[example.output], options=tuple(choices.values()))


_SPACED, _TABBED = "{input} {output}\n", "{input}\t{output}\n"

PRESETS = {
    "sst5": Preset("{input} It is {output}\n", "accuracy"),
    "trec": Preset("{input} Type: {output}\n", "accuracy"),
    "mrpc": Preset(_SPACED, "accuracy", _pair("Sentence 1", "Sentence 2", '{0} Can we say "{1}"?')),
    "qnli": Preset(_SPACED, "accuracy", _pair("Question", "Sentence", '{1} Can we know "{0}"?')),
    "commonsenseqa": Preset("Q: {input}\tA: {output}\n", "accuracy", _choices),
    "swag": Preset(_SPACED, "accuracy", _choices),
    "webquestions": Preset(_SPACED, "words"),
    **dict.fromkeys(("geoquery", "nl2bash", "mtop", "smcalflow"), Preset(_TABBED, "exact")),
    "vqa": Preset(None, "vqa"),
    "captions": Preset(None, "cider"),
}


def find_preset(name: str | None) -> Preset | None:
    if name is not None and name not in PRESETS:
        raise IntervError(f"Unknown preset {name!r}. Use one of: {', '.join(PRESETS)}.")
    return PRESETS[name] if name else None
