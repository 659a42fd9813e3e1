from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interv as iv
from interv.tasks.counterfactuals import counterfactuals


def demos(outputs):
    return [iv.Example(str(i), output, answers=("also right",)) for i, output in enumerate(outputs)]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(["a", "b", "cc", "dd", "eee"]), max_size=9).filter(lambda o: len(set(o)) > 1))
def test_each_is_one_derangement_with_the_closest_lengths(outputs):
    labels = sorted(set(outputs))

    def mismatch(mapping):
        changes = [len(mapping[output]) - len(output) for output in outputs]
        return abs(sum(changes)), sum(map(abs, changes))

    mappings = (dict(zip(labels, order, strict=True)) for order in permutations(labels))
    best = min(mismatch(mapping) for mapping in mappings if all(old != new for old, new in mapping.items()))
    for swapped in counterfactuals(demos(outputs), 2, length=len):
        mapping = {old: demo.output for old, demo in zip(outputs, swapped, strict=True)}
        assert swapped == [iv.Example(str(i), mapping[old]) for i, old in enumerate(outputs)]
        assert sorted(mapping.values()) == labels
        assert all(old != new for old, new in mapping.items())
        assert mismatch(mapping) == best


def test_only_the_seed_decides():
    def draw(seed, global_seed):
        np.random.seed(global_seed)
        return counterfactuals(demos("abcdefgh"), 5, length=len, seed=seed)

    assert draw(0, 1) == draw(0, 2) != draw(1, 1)
    assert len(set(map(tuple, draw(0, 1)))) == 5


def test_one_output_cannot_be_deranged():
    assert counterfactuals(demos("aa"), 0, length=len) == []
    with pytest.raises(iv.IntervError, match="two distinct outputs"):
        counterfactuals(demos("aa"), 1, length=len)
