import pytest
import torch

import interv as iv
from interv.theory.follow_up import best_follow_up, fit_follow_ups
from tests import zoo
from tests.engine.cases import built, close, engine, forced_logprob, static

SITE = iv.Site("resid", 1)


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_it_is_the_total_change_at_the_answers_token(family):
    (model, processor), task = built(family), zoo.task(family, 6)
    runner, demos = engine(model, processor), task[:2]
    queries = [iv.Example(query.input, "x", query.image) for query in task[2:]]
    answers = [runner.answer_ids(query, "x") for query in queries]

    def state(shown, query, answer):
        batch = iv.prepare(model, processor, [query], demos=shown)
        ids = torch.cat([batch["input_ids"], torch.tensor([answer])], dim=1)
        with iv.record(model, SITE, at="all") as states, torch.no_grad():
            model(**batch | {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        return states[SITE][0, -len(answer) :]

    changes = [state(demos, *each) - state([], *each) for each in zip(queries, answers, strict=True)]
    means = torch.cartesian_prod(*(torch.arange(len(change)) for change in changes))
    possible = torch.stack([sum(c[i] for c, i in zip(changes, drawn, strict=True)) / 4 for drawn in means])
    (fitted,) = fit_follow_ups(runner, demos, queries, [SITE], seed=0)
    close(fitted.vectors[SITE], possible[(possible - fitted.vectors[SITE]).norm(dim=1).argmin()])


def test_the_choice_follows_the_answers_probability():
    (model, tokenizer), queries = built("llama"), zoo.task("llama", 4)
    runner = engine(model, tokenizer)
    candidates = [static(model, SITE, seed=seed, at="generated") for seed in range(6)]

    def likelihood(edit):
        answers = [runner.answer_ids(query, query.output, ended=True) for query in queries]
        batches = [iv.prepare(model, tokenizer, [query]) for query in queries]
        return sum(forced_logprob(model, batch, edit, answer) for batch, answer in zip(batches, answers, strict=True))

    prompts, ranking = runner.prompter.prompts([], queries), sorted([None, *candidates], key=likelihood)
    assert best_follow_up(runner, prompts, candidates) is ranking[-1] is not None
    assert best_follow_up(runner, prompts, ranking[: ranking.index(None)]) is None
