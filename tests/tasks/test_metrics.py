import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interv as iv
from interv.tasks.metrics import METRICS


@pytest.mark.parametrize(
    ("prediction", "gold", "exact", "loose"),
    [
        (" Paris ", "Paris", True, True),
        ("other", "Paris", True, True),
        ("café", "cafe\u0301", True, True),
        ("cafe", "café", False, False),
        ("paris.", "Paris", False, True),
        ("Paris, France", "Paris", False, False),
        ("Par", "Paris", False, False),
        ("", "Paris", False, False),
        ("?", "!", False, False),
        ("", "!", False, False),
        ("5", "-5", False, False),
        ("15", "1.5", False, False),
        ("12", "1/2", False, False),
        ("1,000.", "1000", False, True),
        ("covid19", "COVID-19", False, True),
    ],
)
def test_whole_answers_are_marked(prediction, gold, exact, loose):
    example = iv.Example("q", gold, answers=("other",))
    assert [METRICS[name].correct(prediction, example) for name in ("exact", "loose")] == [exact, loose]


TEXT = st.text("aAß15 .-\né\u0301\u0323猫", max_size=6)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(["exact", "loose"]), TEXT, st.sampled_from(["", "\n", "Q:", " ##\n"]), st.data())
def test_reachable_never_gives_up_on_a_right_answer(name, gold, stop, data):
    metric, example = METRICS[name], iv.Example("q", "unrelated", answers=(gold,))
    spellings = [gold, f" {gold} ", gold.upper(), f'"{gold}."', gold.replace("é", "e\u0301"), data.draw(TEXT)]
    right = [text for text in spellings if metric.correct(text, example)]
    assert right
    for generated in ((text + stop).encode() for text in right):
        for end in range(len(generated)):
            assert metric.reachable(generated[:end].decode(errors="replace"), example, stop)


@pytest.mark.parametrize("beginning", ["London", "Pax", "Paris is"])
@pytest.mark.parametrize("name", ["exact", "loose"])
def test_reachable_gives_up_on_a_wrong_beginning(name, beginning):
    assert not METRICS[name].reachable(beginning, iv.Example("q", "Paris"), "\n")
