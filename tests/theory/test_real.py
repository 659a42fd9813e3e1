import pytest

import interv as iv

pytestmark = pytest.mark.real
VERBS = """walk talk jump play work call help look open start turn want watch ask clean cook answer listen learn paint
pull push rain stay visit wait wash climb count cross finish follow kick laugh lift pick""".split()  # noqa: SIM905


def test_a_saved_edit_gives_past_tenses_in_plain_generate(tmp_path):
    model, tokenizer = iv.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    task = [iv.Example(verb, verb + "ed") for verb in VERBS]
    report = iv.diagnose(model, tokenizer, task, shots=8, queries=7, counterfactuals=1, out=tmp_path, progress=False)
    right = []
    for query in report.splits.test:
        batch = tokenizer(f"Q: {query.input}\nA:", return_tensors="pt")
        with iv.intervene(model, iv.load(tmp_path / "intervention.safetensors")):
            output = model.generate(**batch, max_new_tokens=4, do_sample=False)[0, batch.input_ids.shape[1] :]
        right.append(tokenizer.decode(output).startswith(f" {query.output}\n"))
    assert report.accuracy["zero_shot"].value == 0
    assert report.recommendation.accuracy.value == sum(right) / len(right) > 0.5
