from contextlib import ExitStack

import pytest
import torch

import interv as iv
from interv.tasks.format import PLAIN
from tests import zoo
from tests.engine.cases import HEADS, KINDS, built, close

BLOCKS = {"gpt2": "transformer.h", "idefics3": "model.text_model.layers", "idefics2": "model.text_model.layers"}
BLOCKS |= dict.fromkeys(("llava", "llava_next"), "model.language_model.layers")


def processed(family, processor, demos, query):
    """One whole prompt, from the processor alone."""
    if family in zoo.TEXT:
        text = "".join(f"Q: {demo.input}\nA: {demo.output}\n\n" for demo in demos) + f"Q: {query.input}\nA:"
        return processor(text, return_tensors="pt")
    messages = []
    for example in (*demos, query):
        messages.append({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": example.input}]})
        messages.append({"role": "assistant", "content": [{"type": "text", "text": example.output}]})
    text = processor.apply_chat_template(messages[:-1], add_generation_prompt=True)
    return processor(text=[text], images=[[e.image for e in (*demos, query)]], return_tensors="pt")


@torch.no_grad()
def hooked(family, model, inputs):
    seen = {}
    gpt2 = family == "gpt2"
    paths = {"resid": "", "mlp": "mlp", "attn": "attn" if gpt2 else "self_attn"}
    paths |= {"resid_pre": "", "heads": "attn.c_proj" if gpt2 else "self_attn.o_proj"}
    paths |= {kind: "attn.c_attn" if gpt2 else f"self_attn.{kind}_proj" for kind in "qk"}
    if family in ("gemma2", "olmo2"):
        paths |= {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
    if family == "phi3":
        paths |= dict.fromkeys("qk", "self_attn.qkv_proj")
    fused = {"gpt2": [40, 40, 40], "phi3": [24, 12, 12]}.get(family)
    with ExitStack() as stack:
        for layer, block in enumerate(model.get_submodule(BLOCKS.get(family, "model.layers"))):
            for kind, path in paths.items():

                def keep(_, args, output, kind=kind, layer=layer):
                    value = args if kind in ("resid_pre", "heads") else output
                    value = (value[0] if isinstance(value, tuple) else value)[0, -1]
                    seen[iv.Site(kind, layer)] = (
                        value.split(fused)["qk".index(kind)] if fused and len(kind) == 1 else value
                    )

                stack.enter_context(block.get_submodule(path).register_forward_hook(keep))
        model(**inputs)
    size = 10 if gpt2 else 6
    return seen | {site: seen[iv.Site(site.kind, site.layer)].split(size)[site.head] for site in HEADS}


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_traces_equal_hooks_on_single_whole_prompts(family):
    (model, processor), task = zoo.build(family), zoo.task(family)
    if family == "idefics2":  # the others' processors tile by default
        processor.image_processor.do_image_splitting = True
    demos, queries, sites = task[:3], task[3:6], [*iv.sites(model, *KINDS), *HEADS]

    def expected(shown):
        rows = [hooked(family, model, processed(family, processor, shown, query)) for query in queries]
        return torch.cat([torch.stack([row[site] for row in rows]) for site in sites], dim=1)

    fast, plain = (
        iv.trace(model, processor, demos, queries, sites=sites, counterfactuals=3, tiling=family != "llava", fast=flag)
        for flag in (True, False)
    )
    references = {"explicit": expected(demos), "zero_shot": expected([])}
    references["counterfactual"] = sum(map(expected, fast.counterfactual_demos)) / 3
    for name, reference in references.items():
        for traces in (fast, plain):
            close(torch.cat([getattr(traces, name)[site] for site in sites], dim=1), reference)
    last = iv.Site("resid", 2)
    close(fast.change(last, "mapping"), fast.explicit[last] - fast.counterfactual[last])
    close(fast.change(last), fast.explicit[last] - fast.zero_shot[last])
    assert fast.change(last, "mapping").abs().max() > 0.01


def assert_same(one, other):
    for name in ("explicit", "counterfactual", "zero_shot"):
        close(getattr(one, name), getattr(other, name))


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_batching_changes_nothing(family):
    (model, processor), task = built(family), zoo.task(family)
    queries = [*task[2:7], task[0], iv.Example("no picture"), task[2]]

    def run(**options):
        return iv.trace(model, processor, task[:2], queries, counterfactuals=1, template=PLAIN, **options)

    alone = run(fast=False, batch_tokens=1)
    for options in ({"fast": False}, {"batch_tokens": 1}, {"batch_tokens": 70}, {"batch_tokens": 10**6}):
        assert_same(run(**options), alone)


@pytest.mark.parametrize(
    ("family", "size"), [(f, size) for f in zoo.VISION for size in (None, 32 if f == "llava" else 16)]
)
def test_queries_that_share_an_image_or_only_their_text(family, size):
    (model, processor), task = built(family), zoo.task(family)
    one_image = [iv.Example(text, "red", task[3].image) for text in ("hot", "cold up")]
    for queries in (one_image, [iv.Example("hot", "red", task[i].image) for i in (3, 6)], one_image[:1]):
        options = {"counterfactuals": 0, "image_size": size}
        assert_same(*(iv.trace(model, processor, task[:1], queries, fast=f, **options) for f in (True, False)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}),
        ("llama", {"attn_implementation": "eager", "attention_bias": True, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 30}),
        ("mistral", {"sliding_window": None}),
        ("bert", {}),
    ],
)
def test_config_variants_match_the_plain_computation(family, config):
    (model, processor), task = zoo.build(family, **config), zoo.task(family)
    fast = iv.trace(model, processor, task[:3], task[3:7], counterfactuals=1)
    assert_same(fast, iv.trace(model, processor, task[:3], task[3:7], counterfactuals=1, fast=False, batch_tokens=1))


def test_a_length_mismatch_is_reported():
    demos = [iv.Example("a", "red"), iv.Example("b", "red"), iv.Example("c", "red up up")]
    assert iv.trace(*built("llama"), demos, ["d"], counterfactuals=2).length_mismatch == [2, 2]


def test_bad_requests_are_refused():
    task = zoo.task("llama")
    for demos, queries, options, message in [
        ([], task[:2], {}, "at least one demonstration"),
        (["hot", "cold"], task[:2], {}, "without an output"),
        (task[:2], [], {}, "no queries"),
        (task[:2], task[:2], {"sites": iv.Site("resid", 3)}, "does not exist"),
        (task[:2], task[:2], {"counterfactuals": -1}, "count from 0"),
        (task[:2], task[:2], {"batch_tokens": 0}, "at least 1"),
        (list(task) * 3, task[:2], {}, "context window"),
    ]:
        with pytest.raises(iv.IntervError, match=message):
            iv.trace(*built("llama"), demos, queries, **options)
    with pytest.raises(iv.IntervError, match="No contrast"):
        iv.trace(*built("llama"), task[:2], ["a"], counterfactuals=0).change(iv.Site("resid", 0), "mapping")


@pytest.mark.parametrize(("family", "counterfactuals"), [("llama", 0), ("llama", 2), ("idefics3", 1)])
def test_saved_traces_come_back_whole(family, counterfactuals, tmp_path):
    (model, processor), task = zoo.build(family), zoo.task(family, 7)
    sites = [iv.Site("resid", 2), iv.Site("attn_logits", 1), iv.Site("heads", 0, head=1)]
    traces = iv.trace(model, processor, task[:3], task[3:], sites=sites, counterfactuals=counterfactuals)
    traces.save(path := tmp_path / "traces.safetensors")
    loaded = iv.Traces.load(path)
    for name in ("explicit", "counterfactual", "zero_shot", "own_keys", "length_mismatch"):
        torch.testing.assert_close(getattr(loaded, name), getattr(traces, name), rtol=0, atol=0)
    assert list(loaded.explicit) == list(traces.explicit)
    assert {n: keys.tolist() for n, keys in loaded.keys.items()} == {n: k.tolist() for n, k in traces.keys.items()}
    assert (loaded.queries, loaded.counterfactual_demos) == (list(task[3:]), traces.counterfactual_demos)
    with pytest.raises(iv.IntervError, match="not an interv intervention"):
        iv.load(path)
    path.write_bytes(path.read_bytes().replace(traces.explicit[sites[0]][0].numpy().tobytes(), bytes(4 * zoo.WIDTH)))
    with pytest.raises(iv.IntervError, match="checksum"):
        iv.Traces.load(path)
