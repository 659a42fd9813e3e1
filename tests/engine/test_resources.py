"""Memory, kernels and precision, and the state in which the engine leaves a model."""

import pytest
import torch
from torch import nn

import interv as iv
from interv.engine import kernels
from tests import zoo
from tests.engine.cases import built, close, edits, static


def everything(model, processor, task, **options):
    traces = iv.trace(model, processor, task[:2], task[2:], counterfactuals=1, **options)
    edit = static(model, iv.Site("mlp", 1), at="answer")
    scores = iv.sweep(model, processor, task, [None, edit], **options).logprob
    answers = iv.predict(model, processor, task, intervention=edit, max_new_tokens=3, **options)
    return (traces.explicit, traces.counterfactual, scores), answers


def short_of_memory(module, tokens, error=None):
    failures = []

    def refuse(_, args):
        if args[0].shape[:-1].numel() > tokens:
            failures.append(args[0].shape)
            raise error or torch.OutOfMemoryError("out of memory")

    module.register_forward_pre_hook(refuse)
    return failures


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("error", [None, RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_batches_shrink_after_running_out_of_memory(fast, error):
    (model, tokenizer), task = zoo.build("llama"), zoo.task("llama", 12)
    expected = everything(model, tokenizer, task)
    failures = short_of_memory(model.model.layers[2].mlp, 70, error)
    numbers, answers = everything(model, tokenizer, task, fast=fast)
    close(numbers, expected[0])
    assert failures and answers == expected[1]


def test_a_batch_that_fails_while_its_states_are_collected_counts_once(monkeypatch):
    (model, tokenizer), task = zoo.build("llama"), zoo.task("llama", 6)
    options = {"sites": iv.sites(model, "resid"), "counterfactuals": 0, "fast": False}
    expected, calls, original = iv.trace(model, tokenizer, task[:2], task[2:], **options), [], iv.Recording.__getitem__

    def failing(self, site):
        calls.append(site)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return original(self, site)

    monkeypatch.setattr(iv.Recording, "__getitem__", failing)
    close(iv.trace(model, tokenizer, task[:2], task[2:], **options).explicit, expected.explicit)


def test_many_edits_on_one_query_shrink_too():
    (model, tokenizer), task = zoo.build("llama"), zoo.task("llama", 1)
    candidates = [static(model, iv.Site("mlp", 1), seed=seed) for seed in range(40)]
    expected = iv.sweep(model, tokenizer, task, candidates).logprob
    failures = short_of_memory(model.model.layers[2].mlp, 25)
    close(iv.sweep(model, tokenizer, task, candidates).logprob, expected)
    assert failures


@pytest.mark.parametrize(("error", "attempts"), [(torch.OutOfMemoryError("full"), range(2, 12)), (RuntimeError(), [1])])
def test_an_error_that_shrinking_cannot_cure_is_raised(error, attempts):
    model, tokenizer = zoo.build("llama")
    failures = short_of_memory(model.model.layers[0].mlp, 0, error)
    with pytest.raises(type(error)):
        iv.sweep(model, tokenizer, zoo.task("llama", 8), [None])
    assert len(failures) in attempts


def snapshot(model):
    """Every module's attributes and hooks, its attention kernel and its weights."""
    attributes = [
        {name: list(value) if isinstance(value, dict) else id(value) for name, value in vars(module).items()}
        for module in model.modules()
    ]
    configs = [(id(m.config), m.config._attn_implementation) for m in model.modules() if hasattr(m, "config")]
    return attributes, configs, [weight.tolist() for weight in model.parameters()], torch.is_grad_enabled()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "idefics3"])
def test_the_model_is_left_as_it_was_also_after_an_interrupt(family, fast):
    (model, processor), task = zoo.build(family), zoo.task(family, 3)
    expected = everything(model, processor, task, fast=fast)
    model.train()  # GPT-2's dropout would show in the results
    before, calls = snapshot(model), []
    mlp = next(
        module for name, module in model.named_modules() if name.endswith(("h.1.mlp", "text_model.layers.1.mlp"))
    )
    with mlp.register_forward_hook(lambda *_: calls.append(1)):
        close(everything(model, processor, task, fast=fast)[0], expected[0], 0)
    assert snapshot(model) == before
    for fatal in (1, len(calls) // 2, len(calls)):
        countdown = iter(range(fatal - 1, -1, -1))

        def interrupt(*_, countdown=countdown):
            if not next(countdown):
                raise KeyboardInterrupt

        with mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            everything(model, processor, task, fast=fast)
        assert snapshot(model) == before


def test_the_engine_refuses_to_run_inside_an_open_context():
    model, tokenizer = built("llama")
    with pytest.raises(iv.IntervError, match="outside the with"), iv.intervene(model, edits(model)[1]):
        iv.predict(model, tokenizer, ["a"])


needs_onednn = pytest.mark.skipif(
    not isinstance(kernels.fast_linear(torch.device("cpu")), kernels._OneDnnLinear), reason="needs oneDNN and AVX-512"
)


@needs_onednn
@torch.no_grad()
@pytest.mark.parametrize("bias", [None, "dense", "strided", "scalar"])
@pytest.mark.parametrize("layout", ["flat", "batched", "transposed", "sliced", "expanded"])
def test_onednn_computes_the_same_product(layout, bias):
    generator = torch.Generator().manual_seed(0)
    base, weight, offsets = (torch.randn(shape, generator=generator) for shape in [(256, 256), (192, 128), (384,)])
    inputs = {
        "flat": base.view(512, 128),
        "batched": base.view(2, 256, 128),
        "transposed": base.view(128, 512).T,
        "sliced": base[None, :, 1::2],
        "expanded": base[0, :128].expand(300, 128),
    }[layout]
    bias = {None: None, "dense": offsets[:192], "strided": offsets[::2], "scalar": offsets[:1]}[bias]
    with kernels.fast_linear(torch.device("cpu")):
        product = nn.functional.linear(inputs, weight, bias)
    close(product, nn.functional.linear(inputs, weight, bias))


@needs_onednn
def test_a_wide_model_takes_onednn_and_gives_the_same(monkeypatch):
    onednn_calls, real = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *args: onednn_calls.append(1) or real(*args))
    (model, tokenizer), task = zoo.build("llama", intermediate_size=2048, mlp_bias=True), zoo.task("llama", 8)
    fast = everything(model, tokenizer, task)
    assert onednn_calls
    onednn_calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    close(fast[0], everything(model, tokenizer, task)[0], 1e-3)
    assert not onednn_calls


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", zoo.DECODERS)
def test_bfloat16_gives_float32_results_near_the_exact_ones(family, fast):
    (model, processor), task = zoo.build(family), zoo.task(family, 4)
    exact = everything(model.bfloat16().float(), processor, task)[0]
    rounded, answers = everything(model.bfloat16(), processor, task, fast=fast)
    for ours, theirs in [(rounded[0][iv.Site("resid", 2)], exact[0][iv.Site("resid", 2)]), (rounded[2], exact[2])]:
        assert ours.dtype == torch.float32 and 0 < (ours - theirs).norm() < 0.08 * theirs.norm()
    assert len(answers) == 4
