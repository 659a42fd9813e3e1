import random
from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from PIL import Image

import interv as iv
from interv.tasks.splits import NAMES


def words(count):
    return [iv.Example(f"word {i}", f"label {i % 7}") for i in range(count)]


def parts(splits):
    return [getattr(splits, name) for name in ("demos", *NAMES)]


def assert_disjoint(splits, key):
    for one, other in combinations(parts(splits), 2):
        assert one and other and not set(map(key, one)) & set(map(key, other))


@pytest.mark.parametrize(("count", "sizes"), [(600, [16, 100, 100, 100, 100]), (38, [16, 5, 5, 6, 6])])
def test_sizes_shrink_with_the_task(count, sizes):
    splits = iv.split(words(count))
    assert list(map(len, parts(splits))) == sizes
    assert_disjoint(splits, lambda example: example.input)


def test_one_input_stays_in_one_split_whatever_its_case_and_spacing():
    examples = words(60) + [replace(example, input=example.input.upper().replace(" ", "  ")) for example in words(60)]
    splits = iv.split(examples, shots=4)
    assert_disjoint(splits, lambda example: example.input.split()[-1])
    assert len(splits.queries) == 2 * 56


@pytest.mark.parametrize("on_disk", [False, True])
def test_one_image_stays_in_one_split_even_as_a_copy(tmp_path, on_disk):
    examples = []
    for index in range(80):
        image = Image.new("L", (2, 2), index % 40)
        if on_disk:
            image.save(image := tmp_path / f"{index}.png")
        examples += [iv.Example(question, str(index % 3), image, source=str(index % 40)) for question in "ab"]
    assert_disjoint(iv.split(examples, shots=4), lambda example: example.source)


def test_large_groups_leave_room_for_independent_queries():
    examples = [iv.Example(f"word {i % 30}", str(i)) for i in range(900)]
    for part in parts(iv.split(examples, shots=2, queries=10))[1:]:
        assert len(part) == 10 and len({example.input for example in part}) >= 5


def test_given_demos_are_kept_and_never_asked():
    splits = iv.split(words(30), demos=words(3))
    assert splits.demos == words(3)
    assert Counter(splits.queries) == Counter(words(30)[3:])


def test_only_the_seed_decides():
    random.seed(1)
    state = random.getstate()
    first = iv.split(words(80), seed=3)
    assert random.getstate() == state
    random.seed(2)
    assert iv.split(words(80), seed=3) == first != iv.split(words(80), seed=4)


@pytest.mark.parametrize("seed", range(5))
def test_demos_show_a_rare_label(seed):
    examples = [iv.Example(str(i), {0: "rare", 1: "scarce"}.get(i, "common")) for i in range(200)]
    assert {demo.output for demo in iv.split(examples, shots=3, seed=seed).demos} == {"rare", "scarce", "common"}


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (words(35), {}, "at least 36 .* there are 35"),
        (words(10) * 10, {}, "Too few examples"),
        ([], {}, "Too few examples"),
        (words(50), {"shots": 1}, "at least 2 shots"),
        ([iv.Example(str(i), "same") for i in range(50)], {}, "single distinct output, 'same'"),
        ([*words(50), iv.Example("blank", " ")], {}, "'blank' has an empty output"),
        ([*words(50), iv.Example("a", "b", options=("c", "d"))], {}, "not among its options"),
    ],
)
def test_an_unusable_task_is_refused(examples, options, message):
    with pytest.raises(iv.IntervError, match=message):
        iv.split(examples, **options)
