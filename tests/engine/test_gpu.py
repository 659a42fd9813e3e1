import pytest
import torch

import interv as iv
from tests import planted, zoo
from tests.engine.cases import edits, engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("family", zoo.DECODERS)
def test_fast_equals_plain(family, dtype, tolerance):
    (model, processor), task = zoo.build(family), zoo.task(family, 8)
    candidates = edits(model.to("cuda", dtype))

    def run(fast):
        traces = iv.trace(model, processor, task[:3], task[3:], counterfactuals=2, fast=fast)
        runner = engine(model, processor, fast=fast)
        prompts = runner.prompter.prompts(task[:1], task[3:])
        numbers = [torch.cat(list(states.values())) for states in (traces.explicit, traces.counterfactual)]
        numbers.append(iv.sweep(model, processor, task, candidates, fast=fast).logprob)
        numbers.append(runner.score(prompts, candidates, [[[40], [41, 42, 43]]] * len(prompts)))
        return numbers, [answer for row in runner.answer(prompts, candidates) for answer in row]

    (fast, fast_answers), (plain, plain_answers) = run(True), run(False)
    for ours, theirs in zip(fast, plain, strict=True):
        assert (ours.device.type, ours.dtype) == ("cpu", torch.float32)
        assert (ours - theirs).norm() < tolerance * theirs.norm()
    # A random model has near ties, which rounding can tip.
    agreeing = sum(ours == theirs for ours, theirs in zip(fast_answers, plain_answers, strict=True))
    assert agreeing >= len(plain_answers) * (0.95 if dtype == torch.float32 else 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_diagnosis_finds_the_planted_answer(dtype):
    model, tokenizer = planted.build()
    report = iv.diagnose(model.to("cuda", dtype), tokenizer, planted.task(), shots=4, queries=12, progress=False)
    assert (report.recommendation.family, report.recommendation.recovery) == ("local_static", 1)
