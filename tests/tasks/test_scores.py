import math

import pytest

import interv as iv
from interv.tasks.cider import cider
from interv.tasks.scores import SCORES
from interv.tasks.vqa import normalised, vqa_accuracy


@pytest.mark.parametrize(("agreeing", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_out_each_annotator(agreeing, expected):
    example = iv.Example("", "2", answers=["2"] * agreeing + ["3"] * (10 - agreeing))
    assert vqa_accuracy("Two.", example) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The\tT-shirt!", "t shirt"),
        ("red, white", "red white"),
        ("1,000-ish", "1000ish"),
        ("2.5 ft.", "2.5 ft"),
        ("None", "0"),
        ("dont know", "don't know"),
        ("couldnt've", "couldn't've"),
        ("well", "well"),
    ],
)
def test_vqa_answers_are_normalised(text, expected):
    assert normalised(text) == expected


def test_cider_by_hand():
    references = [["A dog's red ball."], ["a cat sleeps here"], ["one bird flies off"]]
    same, clipped, empty = cider(["a dog's red ball", "cat cat", ""], references)
    rare, common = math.log(3), math.log(3 / 2)
    unigrams = rare * rare / (2 * rare * math.sqrt(3 * rare**2 + common**2))
    assert (same, clipped, empty) == pytest.approx((10, 10 * math.exp(-4 / 72) * unigrams / 4, 0))
    with pytest.raises(iv.IntervError, match="2 queries"):
        cider(["a dog"], references[:1])


def test_words_ignores_articles_but_not_a_lone_one():
    examples = [iv.Example("", "x", answers=["The Beatles"]), iv.Example("", "a"), iv.Example("", "a")]
    assert SCORES["words"].of(["beatles.", "the", "A"], examples) == [1, 0, 1]
