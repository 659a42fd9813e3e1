import pytest
import torch

import interv as iv
from tests import zoo
from tests.engine.cases import NEW_TOKENS, built, close, followed

SITE, EARLY = iv.Site("resid", 1), iv.Site("mlp", 0)


@pytest.mark.parametrize("options", [{}, {"batch_tokens": 25}, {"fast": False, "batch_tokens": 40}])
@pytest.mark.parametrize("at", ["last", "all"])
def test_each_query_gets_its_own_value(at, options):
    (model, tokenizer), queries = built("llama"), zoo.task("llama", 5)
    values = 3 * torch.randn(3, 5, zoo.WIDTH, generator=torch.Generator().manual_seed(0))

    def edit(rows):
        first = iv.Static({SITE: values[0, rows], EARLY: values[1, :1]}, at=at)
        return followed(first, iv.Static({SITE: values[2, rows]}, at="generated"))

    def run(asked, edit, **options):
        answers = iv.predict(model, tokenizer, asked, intervention=edit, max_new_tokens=NEW_TOKENS, **options)
        return answers, iv.sweep(model, tokenizer, asked, [edit], **options).logprob[0]

    answers, logprobs = run(queries, edit(slice(None)), **options)
    alone = [run([query], edit(index), fast=False) for index, query in enumerate(queries)]
    assert answers == [texts[0] for texts, _ in alone]
    close(logprobs, torch.cat([scores for _, scores in alone]))
