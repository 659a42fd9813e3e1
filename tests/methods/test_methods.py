"""Each method against its formula, written out with plain torch hooks on a tiny model."""

import copy
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from transformers.models.llama import modeling_llama

import interv as iv
from interv.engine.branches import Branches
from interv.engine.engine import Engine
from interv.methods import function_vector, icr, live, m2iv, mimic, mtv, training, tuned
from interv.methods.catalog import open_lab, plan
from interv.progress import Stages
from interv.theory.settings import Settings
from tests import planted, zoo

pytestmark = pytest.mark.filterwarnings("ignore:Training did not help")

SMALL = {"shots": 4, "queries": 6, "counterfactuals": 2, "progress": False}
QUICK = {"mtv": {"steps": 2, "masks": 3}} | {name: {"epochs": 1} for name in ("i2cl", "live", "m2iv", "mimic", "icr")}
MODEL, TOKENIZER = zoo.build("llama")
BLOCKS, TASK = MODEL.model.layers, zoo.task("llama")
SPLITS = iv.split(TASK, shots=4, queries=6)
ROW = TOKENIZER("Q: red 3 up\nA: blue", return_tensors="pt").input_ids


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@cache
def fitted(name):
    return iv.fit_method(MODEL, TOKENIZER, TASK, name, options=QUICK.get(name), original=True, **SMALL)


def lab(family="llama"):
    model, processor = (MODEL, TOKENIZER) if family == "llama" else zoo.build(family)
    episode = plan(model, processor, zoo.task(family), Settings(shots=4, queries=6, counterfactuals=2))
    return open_lab(model, episode, Stages(shown=False))


def text(demos, query):
    return "".join(f"Q: {each.input}\nA: {each.output}\n\n" for each in demos) + f"Q: {query.input}\nA:"


@contextmanager
def hooked(outputs=(), inputs=()):
    """Each is a list of (module, function of the tensor)."""

    def on_output(change):
        return lambda _, __, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    with ExitStack() as stack:
        for module, change in outputs:
            stack.enter_context(module.register_forward_hook(on_output(change)))
        for module, change in inputs:
            stack.enter_context(module.register_forward_pre_hook(lambda _, args, change=change: (change(args[0]),)))
        yield


@torch.no_grad()
def last(words, outputs=(), inputs=()):
    """[module, width] at the last token."""
    seen = []

    def keep(tensor):
        seen.append(tensor[0, -1])
        return tensor

    with hooked([(each, keep) for each in outputs], [(each, keep) for each in inputs]):
        MODEL(**TOKENIZER(words, return_tensors="pt"))
    return torch.stack(seen)


@torch.no_grad()
def edited(edit):
    with iv.intervene(MODEL, edit):
        return MODEL(ROW).logits


@torch.no_grad()
def by_hand(**hooks):
    with hooked(**hooks):
        return MODEL(ROW).logits


PROJECTIONS = [block.self_attn.o_proj for block in BLOCKS]


def head_means():
    states = [last(text(SPLITS.demos, query), inputs=PROJECTIONS) for query in SPLITS.estimation]
    return torch.stack(states).mean(dim=0).unflatten(1, (4, -1))


def test_task_vector():
    ((site, vector),), edit = fitted("task_vector").vectors.items(), fitted("task_vector")
    close(vector, sum(last(text(SPLITS.demos, query), BLOCKS)[site.layer] for query in SPLITS.estimation[:2]) / 2)
    assert (site.kind, edit.at, edit.operation) == ("resid", "last", "replace")


def test_function_vector():
    means, own = head_means(), lab()
    queries, effects = own.training[::-1][:4], {}

    @torch.no_grad()
    def chance(number, change=None):
        ids = TOKENIZER(text(own.counterfactuals[number % 2], queries[number]), return_tensors="pt")
        with hooked(inputs=[change] if change else []):
            return MODEL(**ids).logits[0, -1].softmax(dim=0)[TOKENIZER(f" {queries[number].output}").input_ids[1]]

    for layer in range(3):
        for head in range(4):

            def patch(heads, layer=layer, head=head):
                heads = heads.clone()
                heads[0, -1].view(4, -1)[head] = means[layer, head]
                return heads

            effects[layer, head] = sum(chance(n, (PROJECTIONS[layer], patch)) - chance(n) for n in range(4)) / 4
    found = function_vector.head_effects(own, function_vector.head_means(own), 4)
    assert list(found.values()) == pytest.approx([float(each) for each in effects.values()], abs=1e-6)
    top = sorted(effects, key=effects.get)[-3:]
    expected = sum(PROJECTIONS[layer].weight.unflatten(1, (4, -1))[:, head] @ means[layer, head] for layer, head in top)
    close(*function_vector.fit(own, heads=3, prompts=4).vectors.values(), expected.detach())


def test_icv():
    stream = [MODEL.model.embed_tokens, *BLOCKS]
    change = torch.stack([(last(each.output, stream) - last(each.input, stream)).flatten() for each in SPLITS.demos])
    component = torch.linalg.svd(change - change.mean(dim=0)).Vh[0]
    vectors = (change.mean(dim=0) + component * (component @ change.mean(dim=0)).sign()).view(4, -1)[1:]

    def turn(vector):
        def change(m):
            gain = 1 + (-cosine_similarity(m, vector, dim=-1)).clamp(min=0)[..., None]
            return m.norm(dim=-1, keepdim=True) * normalize(
                normalize(m, dim=-1) + 0.1 * gain * vector / vector.norm(), dim=-1
            )

        return change

    close(edited(fitted("icv")), by_hand(outputs=[(b.mlp, turn(v)) for b, v in zip(BLOCKS, vectors, strict=True)]))


def test_mtv():
    means = head_means()
    for site, vector in fitted("mtv").vectors.items():
        close(vector, means[site.layer, site.head])
    chances = torch.tensor([[0.2, 0.7]], requires_grad=True)
    masks, losses = torch.tensor([[[1.0, 0]], [[0, 1]], [[1, 1]]]), torch.tensor([1.0, 2, 6])
    mtv.surrogate(chances, masks, losses).backward()
    scores = masks / chances - (1 - masks) / (1 - chances)
    close(chances.grad, (((losses - 3) / (7**0.5 + 0.001))[:, None, None] * scores).sum(dim=0).detach())


def test_i2cl():
    branches, edit = [part for block in BLOCKS for part in (block.self_attn, block.mlp)], fitted("i2cl")
    ends = [TOKENIZER.decode(lab().engine.answer_ids(each, each.output, ended=True)) for each in SPLITS.demos]
    means = sum(last(text([], each) + end, branches) for each, end in zip(SPLITS.demos, ends, strict=True)) / 4
    held, hooks = edit.state_dict(), []
    for index, (branch, mean) in enumerate(zip(branches, means, strict=True)):
        weight = held[f"shift_{index}"] @ mean / mean.square().sum()
        hooks.append((branch, lambda a, beta=held[f"scale_{index}"], shift=weight * mean: beta * a + shift))
    close(edited(edit), by_hand(outputs=hooks))


@contextmanager
def shifting_heads(weights):
    original = modeling_llama.eager_attention_forward

    def attend(module, query, key, value, mask, scaling, **options):
        output, _ = original(module, query, key, value, mask, scaling, **options)
        logits = query @ key.repeat_interleave(2, dim=1).transpose(2, 3) * scaling
        sums = logits.masked_fill(torch.ones(logits.shape[2:]).triu(1).bool(), -torch.inf).logsumexp(dim=-1)
        vector, weight, bias = (each[module.layer_idx] for each in weights.values())
        gate = ((query * weight[:, None]).sum(dim=-1) + bias[:, None] - sums).sigmoid()
        return output + gate.transpose(1, 2)[..., None] * vector, None

    with replacing_attention(attend):
        yield


@contextmanager
def replacing_attention(attend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_llama, "eager_attention_forward", attend)
        MODEL.set_attn_implementation("eager")
        try:
            yield
        finally:
            MODEL.set_attn_implementation("sdpa")


def course_of(method, monkeypatch, **options):
    """Its course with weights far from their start, and two lessons of unequal length."""
    own, random = lab(), torch.Generator().manual_seed(0)
    monkeypatch.setattr(method, "train", lambda _, course, lessons: (course, lessons))
    course, lessons = method.fit(own, **options)
    weights = {name: each + 0.3 * torch.randn(each.shape, generator=random) for name, each in course.weights.items()}
    return course, weights, [min(lessons, key=lambda e: len(e.alone.ids)), max(lessons, key=lambda e: len(e.alone.ids))]


def passes(lessons, context=ExitStack, *, explicit=False):
    """The answers' logits and tokens, the whole text's loss, and the compared tokens' branches, each lesson alone."""
    logits, targets, losses, branches = [], [], [], []
    for each in lessons:
        ids, seen = torch.tensor([*(each.explicit if explicit else each.alone).ids, *each.answer]), []

        def keep(tensor, count=each.compared, seen=seen):
            seen.append(tensor[0, -count:])
            return tensor

        with context(), hooked([(part, keep) for block in BLOCKS for part in (block.self_attn, block.mlp)]):
            whole = MODEL(ids[None, :-1]).logits[0]
        logits.append(whole[-len(each.answer) :])
        targets += each.answer
        losses.append(cross_entropy(whole, ids[1:], reduction="none"))
        branches.append(torch.stack(seen))
    return torch.cat(logits), torch.tensor(targets), torch.cat(losses).mean(), torch.cat(branches, dim=1)


def kl(teacher, student):
    return (teacher.softmax(dim=1) * (teacher.log_softmax(dim=1) - student.log_softmax(dim=1))).sum(dim=1).mean()


@torch.no_grad()
def test_live(monkeypatch):
    course, weights, lessons = course_of(live, monkeypatch)

    def shift(vector):
        return lambda h: (h + vector) * h.norm(dim=-1, keepdim=True) / (h + vector).norm(dim=-1, keepdim=True)

    hooks = [(block, shift(a * v)) for block, a, v in zip(BLOCKS, weights["alpha"], weights["vector"], strict=True)]
    student, _, whole, _ = passes(lessons, lambda: hooked(hooks))
    close(course.loss(weights, lessons), kl(passes(lessons, explicit=True)[0], student) + 0.5 * whole)


@torch.no_grad()
def test_m2iv(monkeypatch):
    course, weights, lessons = course_of(m2iv, monkeypatch, synergy=2)
    branches, shifts = [p for b in BLOCKS for p in (b.self_attn, b.mlp)], weights["alpha"][:, None] * weights["vector"]
    hooks = [(branch, lambda a, shift=shift: a + shift) for branch, shift in zip(branches, shifts, strict=True)]
    student, targets, _, states = passes(lessons, lambda: hooked(hooks))
    matrices = torch.stack([torch.corrcoef(torch.cat([*pair], dim=1).T)[:40, 40:] for pair in states.split(2)])
    synergy = ((matrices - torch.eye(40)).square() * (0.005 + 0.995 * torch.eye(40))).sum() / (3 * 40)
    mimicry = kl(passes(lessons, explicit=True)[0], student)
    close(course.loss(weights, lessons), mimicry + 0.5 * cross_entropy(student, targets) + 2 * synergy)


@torch.no_grad()
def test_mimic(monkeypatch):
    course, weights, lessons = course_of(mimic, monkeypatch)
    *_, whole, states = passes(lessons, lambda: shifting_heads(weights))
    error = (states - passes(lessons, explicit=True)[3])[1::2].square().mean()
    close(course.loss(weights, lessons), error + 0.5 * whole)


@torch.no_grad()
def test_icr(monkeypatch):
    course, weights, lessons = course_of(icr, monkeypatch, rank=3)
    edit, attention, (lesson,) = course.edit(weights), BLOCKS[2].self_attn, lessons[:1]
    queries = torch.stack([last(text(SPLITS.demos, each), [attention.q_proj])[0] for each in lab().training])
    close((torch.linalg.svd(queries - queries.mean(dim=0)).Vh[:3] @ edit.query_0.T).abs(), torch.eye(3))
    hidden = torch.nn.functional.gelu(edit.weight_0 @ last(text([], lesson.alone.query), [BLOCKS[1]])[0] + edit.bias_0)
    alpha, gamma = (edit.weight_1 @ hidden + edit.bias_1).split([3, 4])
    alpha, gamma, seen, original = alpha.tanh(), gamma.sigmoid(), [], modeling_llama.eager_attention_forward

    def attend(module, query, key, value, mask, scaling, **options):
        if module is attention:
            bias = (seen[-2] @ edit.query_0.T * alpha) @ (seen[-1] @ edit.key_0.T).T
            bias[:, len(lesson.alone.ids) :] = 0
            mask = mask + gamma[:, None, None] * bias
        return original(module, query, key, value, mask, scaling, **options)

    with hooked([(part, lambda x: seen.append(x[0]) or x) for part in (attention.q_proj, attention.k_proj)]):
        student, targets, *_ = passes([lesson], lambda: replacing_attention(attend))
    routed, plain = (-(each.softmax(1) * each.log_softmax(1)).sum(dim=1) for each in (student, passes([lesson])[0]))
    penalty = 0.01 * (routed - plain).relu().mean() + 0.001 * alpha.abs().mean() + 0.02 * gamma.mean()
    close(course.loss(weights, [lesson]), cross_entropy(student, targets) + penalty)


@pytest.mark.parametrize("name", [*iv.METHODS, "tuned"])
@pytest.mark.parametrize("family", ["gpt2", "idefics3"])
def test_each_fits_saves_and_leaves_the_model_alone(family, name, tmp_path):
    (model, processor), task = zoo.build(family), zoo.task(family)
    before = copy.deepcopy(model.train().state_dict())
    with torch.inference_mode(family == "gpt2"):
        edit = iv.fit_method(model, processor, task, name, options=QUICK.get(name), original=True, **SMALL)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(each.grad is None and each.requires_grad for each in model.parameters())
    edit.save(tmp_path / "edit.safetensors")
    together = iv.sweep(model, processor, task[:3], [iv.load(tmp_path / "edit.safetensors")]).logprob
    close(together, torch.cat([iv.sweep(model, processor, [each], [edit], fast=False).logprob for each in task[:3]], 1))


@pytest.mark.parametrize("method", [mimic, icr])
@pytest.mark.parametrize("beams", [1, 2])
def test_attention_edits_generate_alike_with_and_without_a_cache(method, beams, monkeypatch):
    course, weights, _ = course_of(method, monkeypatch)
    batch, found = iv.prepare(MODEL, TOKENIZER, TASK[:3]), []
    options = {"max_new_tokens": 4, "num_beams": beams, "output_scores": True, "return_dict_in_generate": True}
    for cached in (True, False):
        with iv.intervene(MODEL, course.edit(weights)):
            found.append(MODEL.generate(**batch, use_cache=cached, **options).scores)
    close(*found)


@pytest.mark.parametrize("family", ["llama", "mistral", *zoo.VISION])
def test_the_students_and_the_teachers_passes_equal_whole_prompts(family):
    own, sites = lab(family), [iv.Site("mlp", 1), iv.Site("resid", 2)]
    lessons, plain = own.lessons[:4], Engine(own.anatomy.model, own.engine.prompter, fast=False)
    own.tutor.prepare(lessons, sites)
    counts, attempt = [each.compared for each in lessons], own.tutor.attempt(lessons, None, sites)
    for explicit, site in zip((True, False), sites, strict=True):
        expected = plain.endings(
            [each.read(each.explicit if explicit else each.alone) for each in lessons], counts, sites
        )
        close(
            own.tutor.states(lessons, site) if explicit else attempt.states[site],
            torch.cat([e[site] for e in expected]),
        )
    scores = plain.score([each.alone for each in lessons], [None], [[each.answer] for each in lessons])
    close(attempt.loss, -scores.sum() / len(attempt.targets))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "idefics3"])
def test_training_on_the_answers_alone_gives_the_gradients_of_whole_prompts(family, monkeypatch):
    own, random = lab(family), torch.Generator().manual_seed(0)
    monkeypatch.setattr(tuned, "train", lambda _, course, __: course)
    course, lessons = tuned.fit(own), own.lessons[:5]
    own.tutor.hold([lessons])
    prompt_passes, begin = [], Branches.__init__
    monkeypatch.setattr(Branches, "__init__", lambda *a, **k: prompt_passes.append(1) or begin(*a, **k))
    for _ in range(2):
        weights = {n: torch.randn(w.shape, generator=random).requires_grad_() for n, w in course.weights.items()}
        losses = [own.tutor.attempt(lessons, course.edit(weights), whole=whole).loss for whole in (False, True)]
        close(*([loss, *torch.autograd.grad(loss, list(weights.values()))] for loss in losses))
    assert len(prompt_passes) == 1


def accuracy(edit, loaded):
    test = planted.task(400)[300:324]
    answers = iv.predict(*loaded, test, intervention=edit)
    return sum(answer == each.output for answer, each in zip(answers, test, strict=True)) / len(test)


@pytest.mark.parametrize("name", ["mtv", "i2cl", "live", "m2iv", "mimic", "tuned"])
def test_the_trained_methods_learn_a_planted_task(name):
    loaded, options = (
        planted.build(),
        {"mtv": {"steps": 40, "masks": 8}, "i2cl": {"epochs": 20}, "tuned": {"rate": 0.1}}.get(name),
    )
    edit = iv.fit_method(*loaded, planted.task(), name, options=options, **SMALL | {"shots": 8, "queries": 24})
    assert accuracy(None, loaded) == 0 and accuracy(edit, loaded) >= 0.4


def test_icr_learns_answers_that_a_planted_routing_gives(monkeypatch):
    """The planted model needs content that routing its last layer cannot supply."""
    model, task = copy.deepcopy(MODEL), zoo.task("llama", 400)
    model.lm_head.weight.data *= 3  # so that its likeliest token is likely
    own = open_lab(model, plan(model, TOKENIZER, task, Settings(shots=4, queries=80)), Stages(shown=False))
    monkeypatch.setattr(icr, "train", lambda _, course, __: course)
    course = icr.fit(own, rank=2, epochs=4)
    truth = course.edit(course.weights | {"bias": torch.tensor([1.0, -1] + [1] * 4)})

    @torch.no_grad()
    def answers(lessons, edit):
        attempt = own.tutor.attempt(lessons, edit)
        return attempt.logits.argmax(dim=1).split([len(each.answer) for each in lessons])

    for lessons in (own.lessons, own.checks):
        for each, answer in zip(lessons, answers(lessons, truth), strict=True):
            vars(each)["answer"] = answer[:1].tolist()
    own.tutor._kept.clear()
    own.tutor.prepare(own.lessons, explicit=False)
    test = own.tutor.lessons(iv.split(task, shots=4, queries=80).test)

    def agreement(edit):
        return sum(a[0] == b[0] for a, b in zip(answers(test, edit), answers(test, truth), strict=True)) / len(test)

    assert agreement(training.train(own, course, own.lessons)) > agreement(None) + 0.3


def test_training_that_overflows_is_refused(monkeypatch):
    monkeypatch.setattr(live, "divergence", lambda _, student: student.sum() * torch.inf)
    with pytest.raises(iv.IntervError, match="overflows"):
        live.fit(lab())


def test_a_lone_space_is_not_an_answers_first_token():
    own = lab()
    prompts = own.write([], [iv.Example("red", digit) for digit in "12"])
    assert own.engine.answer_ids(prompts[0].query, "1")[0] == own.engine.answer_ids(prompts[0].query, "2")[0]
    assert len(own.first_token_logprobs(prompts, [None]).unique()) == 2


def test_training_keeps_the_best_round_and_stops(monkeypatch):
    losses, seen = iter([14, 13, 12, 11, 3, 5, 6, 7, 9]), []  # the rounds, and then the start
    monkeypatch.setattr(training, "_checked", lambda _, __, weights: seen.append(weights) or next(losses))
    (own := lab()).original = True
    edit = m2iv.fit(own, epochs=100)
    assert len(seen) == 9
    close(torch.stack(list(edit.vectors.values())), seen[4]["alpha"][:, None] * seen[4]["vector"])


def test_refining_takes_every_family_and_mends_a_weak_edit():
    loaded = planted.build(talkative=True)
    report = iv.diagnose(*loaded, planted.task(), **SMALL | {"queries": 24})
    for name, family in report.families.items():
        before = copy.deepcopy(family.intervention.state_dict())
        refined = iv.refine(*loaded, report.splits, family.intervention, epochs=1, progress=False)
        assert {key: each.shape for key, each in refined.state_dict().items()} == {
            k: v.shape for k, v in before.items()
        }
        torch.testing.assert_close(family.intervention.state_dict(), before, rtol=0, atol=0, msg=name)
    loaded = planted.build()
    weak = iv.Static({iv.Site("resid", 0): 0.1 * torch.randn(zoo.WIDTH, generator=torch.Generator().manual_seed(0))})
    assert (
        accuracy(weak, loaded) < 0.2 < 0.8 < accuracy(iv.refine(*loaded, report.splits, weak, progress=False), loaded)
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lora", {}, "Unknown method"),
        ("live", {"steps": 1}, "It has: epochs, kind"),
        ("mtv", {"steps": 0}, "such as 600"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(iv.IntervError, match=message):
        iv.fit_method(MODEL, TOKENIZER, TASK, name, options=options)
