"""Attention written out by hand, for one unpadded row at a time."""

import copy

import torch
import transformers as tf

import interv as iv
from tests.hooks import reference as ref

LAYER, HEADS = 1, 4
SITE = iv.Site("attn_logits", LAYER)


def by_hand(model, row, indices=(), change=None):
    """The output and the layer's logits [token, head, key], after `change` to the logits of the tokens `indices`."""
    found, model = [], copy.deepcopy(model)
    config = model.config.get_text_config()

    def attend(module, query, key, value, _mask, scaling, softcap=None, sliding_window=None, **_):
        shared = query.shape[1] // key.shape[1]
        logits = torch.stack([query[0, h] @ key[0, h // shared].T * scaling for h in range(HEADS)], dim=1)
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        if module.layer_idx == LAYER:
            if change:
                logits[indices] = change(logits[indices])
            found.append(logits)
        behind = torch.arange(len(logits))[:, None] - torch.arange(len(logits))
        hidden = ((behind < 0) | (behind >= (sliding_window or len(logits)))) & (config.model_type != "bert")
        weights = logits.masked_fill(hidden[:, None], -torch.inf).softmax(dim=2)
        return torch.stack([weights[:, h] @ value[0, h // shared] for h in range(HEADS)], dim=1)[None], None

    tf.AttentionInterface.register("by_hand", attend)
    config._attn_implementation_internal = "by_hand"
    return ref.output(model, row)[0], found[0]
