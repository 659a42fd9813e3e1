"""Files of format version 1, which every later release must read. Add files for a new version; never remake these."""

from pathlib import Path

import pytest
import torch

import interv as iv

STORED = Path(__file__).parents[1] / "stored"
RESID, HEAD = iv.Site("resid", 1), iv.Site("heads", 2, head=3)


@pytest.mark.parametrize("kind", ["static", "conditional"])
def test_the_model_and_the_prompt_format(kind):
    edit = iv.load(STORED / f"{kind}-v1.safetensors")
    assert edit.format == iv.PromptFormat(
        template="{input} → {output};", image_size=16, tiling=True, multiline=True, max_new_tokens=5, options=("a", "b")
    )
    assert str(edit.identity) == "tiny-llama (llama, 3 layers, width 40)"
    assert {name: set(values) for name, values in edit.identity.weights.items()} == {
        "embedding": {0.5},
        "last_attention_output": {0.5},
        "last_query": {0.5},
    }


def test_static():
    edit = iv.load(STORED / "static-v1.safetensors")
    assert (type(edit), edit.sites, edit.at, edit.operation) == (iv.Static, (HEAD, RESID), (-1, 2), "add_renorm")
    wanted = [torch.tensor([1, -2, 3, -4, 5, -6], dtype=torch.bfloat16), torch.arange(40) / 8]
    torch.testing.assert_close(list(edit.vectors.values()), wanted, atol=0, rtol=0)


def test_conditional():
    edit = iv.load(STORED / "conditional-v1.safetensors")
    assert (type(edit), edit.sites, edit.at, edit.operation) == (iv.Conditional, (HEAD, RESID), "answer", "replace")
    assert edit.reads == iv.Site("q", 0, head=1)
    values = edit.values(torch.tensor([[2.0, -3, 5, 7, 11, 13]]))
    # The hidden layer is GELU(2 - 1, -3 + 2) = (0.841345, -0.158655), which gives these three coefficients.
    first, second, third = 1.524035, 1.889415, 3.254795
    torch.testing.assert_close(values[HEAD][0], 1 + first * torch.arange(6))
    torch.testing.assert_close(values[RESID][0], torch.arange(40) / 8 + torch.tensor([second, third] + [0] * 38))


def test_routing_with_a_follow_up():
    edit, site = iv.load(STORED / "routing-v1.safetensors"), iv.Site("attn_logits", 1)
    assert (type(edit), edit.sites, edit.reads.name, edit.at, edit.skip) == (
        iv.Routing,
        (site,),
        "resid.0",
        "answer",
        2,
    )
    # The coefficient is 1.5 and the query's term 3. The keys' terms, 3 and -1, centre to 2 and -2.
    coefficients, keys = edit.values(torch.tensor([[1.0, 0]]))[site], edit.project_keys(site, torch.eye(2)[None])
    bias = edit.bias(site, coefficients, torch.ones(1, 1, 2), keys, torch.tensor([[True, True]]))
    assert bias[0, 0].tolist() == [[9, -9], [-18, 18]]
    assert (edit.follow_up.at, edit.follow_up.operation) == ("generated", "rescale")
    assert {site.name: vector.tolist() for site, vector in edit.follow_up.vectors.items()} == {"mlp.2": [4, 5]}
