"""Converted edits in steering-vectors and TransformerLens themselves, on GPT-2.

    pip install --no-deps steering-vectors transformer-lens accelerate beartype fancy-einsum psutil typeguard
    python benchmarks/other_tools.py

Both pin an older transformers, hence --no-deps. Each line gives the largest difference in logits from our own hooks.
"""

from itertools import product

import torch
from steering_vectors import SteeringVector
from transformer_lens.model_bridge import TransformerBridge

import interv as iv

GPT2 = "openai-community/gpt2"


@torch.no_grad()
def main():
    model, tokenizer = iv.load_model(GPT2, device="cpu")
    batch, vector = tokenizer("The capital of Peru is", return_tensors="pt"), torch.linspace(-5, 5, 768)

    def generated(context):
        with context:
            options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
            return torch.stack(model.generate(**batch, max_new_tokens=3, do_sample=False, **options).logits)

    for kind, tokens in product(("decoder_block", "self_attn", "mlp"), (None, [-1])):
        theirs = SteeringVector({5: vector, -3: -vector}, kind)
        edit = iv.from_steering_vector(model, theirs, multiplier=2, token_indices=tokens)
        fields, options = iv.to_steering_vector(model, edit)
        contexts = theirs.apply(model, multiplier=2, **options), SteeringVector(**fields).apply(model, **options)
        ours = generated(iv.intervene(model, edit))
        print(
            f"steering-vectors, {kind}, {edit.at}: {max((generated(each) - ours).abs().max() for each in contexts):.0e}"
        )

    edit = iv.Static(
        {iv.Site(kind, layer): vector for layer, kind in enumerate(("attn", "mlp", "resid", "resid_pre"), 4)}
    )
    hooks = iv.to_transformer_lens(edit, prompt_length=batch.input_ids.shape[1])
    theirs = TransformerBridge.boot_transformers(GPT2, device="cpu").run_with_hooks(batch.input_ids, fwd_hooks=hooks)
    with iv.intervene(model, edit):
        print(f"TransformerLens: {(theirs - model(**batch).logits).abs().max():.0e}")


if __name__ == "__main__":
    main()
