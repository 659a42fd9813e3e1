"""A folder of saved edits with their diagnostics, which is searched with a few examples of a new task."""

import json
import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scipy.stats import binomtest
from torch import Tensor, nn

from interv.engine.setup import open_engine
from interv.errors import IntervError
from interv.files import read_versioned, write_atomically
from interv.hooks.anatomy import Anatomy
from interv.hooks.identity import same_weights
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.loading import load
from interv.interventions.static import Static
from interv.report import folder as results
from interv.report.report import Report
from interv.tasks.example import Example
from interv.tasks.format import PromptFormat
from interv.tasks.metrics import METRICS
from interv.tasks.task import as_examples

FORMAT_VERSION = 1
PROFILE = "profile.json"
LEAST_EXAMPLES = 3
_LUCK, _SIGNIFICANCE = 0.05, 0.05  # the least that a wrong edit is taken to score, and how seldom it may pass


@dataclass(frozen=True)
class Entry:
    name: str
    profile: dict[str, Any]  # task, family, accuracy, recovery, n and evidence, if it came from a diagnosis
    path: Path = field(repr=False)

    @property
    def intervention(self) -> Intervention:
        return load(self.path / results.INTERVENTION)


@dataclass(frozen=True, repr=False)
class Offer:
    """The examples chose this edit, so its score on them is optimistic."""

    name: str
    correct: int
    zero_shot: int
    n: int
    intervention: Intervention

    def __repr__(self) -> str:
        return f"{self.name}: {self.correct} of {self.n} right, against {self.zero_shot} without it"


class Library(Mapping[str, Entry]):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(path.parent.name for path in self.folder.glob(f"[!.]*/{PROFILE}")))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Entry:
        if name not in list(self):
            raise KeyError(f"{self.folder} has no edit named {name!r}")
        fields = read_versioned(self.folder / name / PROFILE, "profile", FORMAT_VERSION)
        return Entry(name, fields["profile"], self.folder / name)

    def __repr__(self) -> str:
        def line(each: Entry) -> str:
            found = each.profile
            scored = (
                f", recovery {found['recovery']:.2f} (n = {found['n']})" if found.get("recovery") is not None else ""
            )
            return (
                f"{each.name}: {found.get('family') or found['kind']} at {found['sites']}{scored}, for {found['model']}"
            )

        return "\n".join(map(line, self.values())) or f"{self.folder} has no edits."

    def add(self, name: str, source: Report | Intervention | str | os.PathLike[str]) -> Entry:
        """From a report or its folder, whose diagnostics come along, or from an edit or its file."""
        if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
            raise IntervError(f"{name!r} cannot name an edit. Use up to 100 letters, digits, spaces, dots and dashes.")
        if (self.folder / name).exists():
            raise IntervError(f"{self.folder} already has {name!r}. Choose another name, or remove that folder.")
        edit, profile = _opened(source)
        if edit.identity is None:
            raise IntervError("This edit does not know its model. Save it with save(path, model=model), and add that.")
        sites = edit.sites[0].name if len(edit.sites) == 1 else f"{len(edit.sites)} sites"
        profile |= {"kind": edit.kind, "sites": sites, "model": edit.identity.name or edit.identity.model_type}
        self.folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=self.folder, prefix=".partial-"), name)
        try:
            edit.save(staging / results.INTERVENTION)
            document = {"content": "interv.profile", "format_version": FORMAT_VERSION, "profile": profile}
            write_atomically(staging / PROFILE, json.dumps(document, indent=1, ensure_ascii=False).encode())
            staging.rename(self.folder / name)
        finally:
            shutil.rmtree(staging.parent)
        return self[name]

    def require_entries(self) -> None:
        if not len(self):
            raise IntervError(f"{self.folder} has no edits. Add some, or give another folder.")

    def search(
        self, model: nn.Module, processor: Any, examples: Iterable[Example], *, scoring: str = "exact"
    ) -> list[Offer]:
        """The edits for this model that answer more of the examples than luck would, the best first."""
        self.require_entries()
        edits = {name: edit for name, entry in self.items() if _suits(edit := entry.intervention, model)}
        if not edits:
            raise IntervError(f"No edit in {self.folder} was fitted on this model. Use the model that they name.")
        return self.check(model, processor, examples, edits, scoring=scoring)

    @staticmethod
    def check(
        model: nn.Module,
        processor: Any,
        examples: Iterable[Example],
        edits: Mapping[str, Intervention],
        *,
        scoring: str = "exact",
    ) -> list[Offer]:
        """As `search`, for any edits, such as composed ones. Each runs in its own prompt format."""
        asked = list({(each.input, each.image_handle): each for each in as_examples(examples, "examples")}.values())
        if len(asked) < LEAST_EXAMPLES or scoring not in ("exact", "loose"):
            raise IntervError(f'Give at least {LEAST_EXAMPLES} distinct examples, and the scoring "exact" or "loose".')
        by_format, found = defaultdict(list), []
        for name, edit in edits.items():
            by_format[edit.format and replace(edit.format, options=(), max_new_tokens=1)].append(name)
        commonest = max(Counter(each.output for each in asked).values())
        # Among listed options every edit guesses, and the best of many guesses well.
        guess = max(_LUCK, sum(1 / len(set(each.options)) for each in asked if each.options) / len(asked))
        level = _SIGNIFICANCE / (len(edits) if any(each.options for each in asked) else 1)
        for names in by_format.values():
            group = [edits[name] for name in names]
            # An edit's own options are another task's labels.
            engine = open_engine(model, processor, group, options=(), max_new_tokens=_longest(group))
            graded = engine.grade(engine.prompter.prompts([], asked, room=1), [None, *group], METRICS[scoring])
            (zero_shot, *counts), logprobs = graded.correct.sum(dim=1).tolist(), graded.logprob.mean(dim=1)[1:].tolist()
            luck = max(guess, zero_shot / len(asked), commonest / len(asked) * (commonest > 1))
            for name, correct, logprob in zip(names, counts, logprobs, strict=True):
                if binomtest(correct, len(asked), luck, alternative="greater").pvalue < level:
                    found.append(((correct, logprob), Offer(name, correct, zero_shot, len(asked), edits[name])))
        return [offer for _, offer in sorted(found, key=lambda pair: pair[0], reverse=True)]

    def compose(self, weights: Mapping[str, float]) -> Intervention:
        """The weighted sum of static, additive edits. Follow-ups, which all serve to end an answer, are averaged."""
        if unknown := set(weights) - set(self):
            raise IntervError(f"{self.folder} has no edit named {min(unknown)!r}. It has: {', '.join(self)}.")
        weights = {name: weight for name, weight in weights.items() if weight}
        edits = [self[name].intervention for name in weights]
        if not edits or not all(isinstance(each, Static) and each.operation == "add" for each in edits):
            raise IntervError("Only static edits that add can be composed. For others, pass several to iv.intervene.")
        first = edits[0]
        if any(_manner(each) != _manner(first) or not _same_model(first, each) for each in edits):
            raise IntervError("These edits differ in their model, prompt or timing, so their sum would mean nothing.")
        composed = Static(_summed(edits, weights.values()), at=first.at)
        if follow_ups := [each.follow_up for each in edits if each.follow_up is not None]:
            composed.follow_up = Static(_summed(follow_ups, [1 / len(follow_ups)] * len(follow_ups)), at="generated")
        composed.identity = first.identity
        composed.format = first.format and replace(first.format, options=(), max_new_tokens=_longest(edits))
        return composed


def _opened(source: Any) -> tuple[Intervention, dict[str, Any]]:
    if isinstance(source, Intervention):
        return source, {}
    if isinstance(source, Report):
        edit, document = source.intervention, json.loads(source.to_json())
    elif (path := Path(source)).is_dir():
        edit = load(path / results.INTERVENTION) if (path / results.INTERVENTION).exists() else None
        document = json.loads((path / results.JSON).read_bytes()) if edit and (path / results.JSON).exists() else None
    else:
        return load(path), {}
    if edit is None:
        raise IntervError("There is no edit to add: the diagnosis abstained, or this is not its folder.")
    if document is None:
        return edit, {}
    advice = {name: document["recommendation"][name] for name in ("family", "accuracy", "recovery", "n")}
    return edit, {"task": document["task"], **advice, "evidence": document.get("evidence")}


def _suits(edit: Intervention, model: nn.Module) -> bool:
    anatomy = Anatomy(model)
    try:
        if edit.identity:
            edit.identity.require(anatomy)
    except IntervError:
        return False
    return True


def _same_model(one: Intervention, other: Intervention) -> bool:
    assert one.identity and other.identity
    shapes = ((each.model_type, each.layers, each.width) for each in (one.identity, other.identity))
    return len(set(shapes)) == 1 and same_weights(one.identity.weights, other.identity.weights)


def _manner(edit: Intervention) -> tuple[Any, ...]:
    return str(edit.at), edit.format and (edit.format.template, edit.format.image_size, edit.format.tiling)


def _longest(edits: Iterable[Intervention]) -> int:
    return max(each.format.max_new_tokens if each.format else PromptFormat.max_new_tokens for each in edits)


def _summed(edits: Iterable[Intervention], weights: Iterable[float]) -> dict[Site, Tensor]:
    total: dict[Site, Any] = defaultdict(int)
    for edit, weight in zip(edits, weights, strict=True):
        for site, vector in edit.values(None).items():
            total[site] = total[site] + weight * vector
    return total
