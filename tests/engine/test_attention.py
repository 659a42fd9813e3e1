import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from interv.engine.attention import SHARED, Tree, TreeAttention
from tests.engine.cases import close

QUERIES = st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(1, 4), max_size=3)), min_size=1, max_size=6)


def passes(trunk, queries):
    """Each pass's tokens as (query, lane, position, fork, ancestors), with ancestors found by walking the tree."""
    prefix, prompts, lanes = [], [], [[], [], []]

    def grow(into, chain, query, lane, fork=None):
        chain = [*chain, (query, lane, len(chain))]
        into.append((*chain[-1], len(chain) - 1 if fork is None else fork, chain))
        return chain

    shared, lane = [], 0
    for _ in range(trunk):
        shared = grow(prefix, shared, SHARED, SHARED)
    for query, (length, branches) in enumerate(queries):
        own = shared
        for _ in range(length):
            own = grow(prompts, own, query, SHARED)
        for steps in branches:
            chain, lane = own[:-1], lane + 1
            for step in range(steps):
                chain = grow(lanes[max(0, step - 1)], chain, query, lane, len(own) - 1)
    return [tokens for tokens in (prefix, prompts, *lanes) if tokens]


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(st.integers(0, 12), QUERIES, st.none() | st.integers(1, 15), st.sampled_from([1, 2, 4]))
def test_tree_attention_equals_a_dense_mask(trunk, queries, window, key_heads):
    generator = torch.Generator().manual_seed(0)
    past, names, keys, values = [], [], [], []
    for tokens in passes(trunk, queries):
        query, key, value = (torch.randn(h, len(tokens), 3, generator=generator) for h in (4, key_heads, key_heads))
        names += [token[:3] for token in tokens]
        keys.append(key.repeat_interleave(4 // key_heads, dim=0))
        values.append(value.repeat_interleave(4 // key_heads, dim=0))
        mask = torch.tensor([[name in token[4][-(window or 99) :] for name in names] for token in tokens])
        weights = (0.7 * query @ torch.cat(keys, dim=1).mT).masked_fill(~mask, -torch.inf).softmax(dim=2)

        tree = Tree(*np.array([token[:4] for token in tokens]).T)
        attention = TreeAttention(tree, list(past), window=window, keep=True)
        for layer in range(2):  # the second reuses the first one's mask
            close(attention(layer, query, key, value, 0.7), (weights @ torch.cat(values, dim=1)).transpose(0, 1), 1e-5)
        past.append(attention.segment)
