import csv
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import numpy as np
import pytest

import interv as iv
from interv.study import hypotheses
from interv.study.study import FILES
from tests.study.cases import observation, study


@pytest.fixture(scope="module")
def planted():
    """Each diagnostic orders its own outcome exactly, and knows nothing of the others."""
    random = np.random.default_rng(0)

    def episode(seed, alpha):
        shared, predictable, spread, gap = random.uniform(size=4)
        static = 1 - alpha + 0.1 * shared
        conditional = static + 0.1 * predictable
        recoveries = static, conditional, static, conditional + spread, conditional + spread + gap
        diagnostics = {"sharedness": static**2, "predictor_r2": predictable, "kappa": spread, "g_add": gap}
        return observation(seed, recoveries, alpha=alpha, validation=(0, 1, 0, 2, 0), **diagnostics)

    return study(episode(seed, alpha) for seed in range(10) for alpha in (0, 0.5, 1))


def test_planted_relations_are_found(planted):
    rows = planted.tables["Correlations"].rows
    for claim in (hypotheses.SHAREDNESS, hypotheses.PREDICTABILITY):
        assert rows[str(claim)]["Controlled"].interval == pytest.approx((1, 1))
    for claim in (hypotheses.DISPERSION, hypotheses.GAP):
        assert rows[str(claim)]["Controlled"].value == pytest.approx(1)
    assert rows["H2: mapping sharedness and static recovery"]["Controlled"].value is None


def test_gains_compare_the_families_that_validation_chose():
    each = observation(0, (0.1, 0.9, 0.3, 0.8, 0.7), validation=(0.6, 0.5, 0.7, 0.2, 1))
    assert hypotheses.DISPERSION.columns([each])[1:] == [[0.2], [0.1]]
    assert hypotheses.GAP.columns([each])[1:] == [[0.4], [0.3]]


def test_the_sweep_has_a_column_for_each_alpha(planted):
    static = planted.tables["Table 2: recovery on task"].rows["Static"]
    assert list(static) == ["α = 0", "α = 0.5", "α = 1", "Average"]
    assert [each.value for each in static.values()] == pytest.approx([1.05, 0.55, 0.05, 0.55], abs=0.03)
    # α varies within a seed and not between seeds, so it must not widen the average's interval.
    assert np.ptp(static["Average"].interval) < 0.05
    assert planted.tables["Table 2: accuracy on task"].rows["Shuffled coefficients"]["Average"].value == pytest.approx(
        0.225
    )


def test_episodes_without_a_gain_count_for_accuracy_alone():
    episodes = [observation(0, [1] * 5), observation(1, [0] * 5, gain=0), observation(0, [0.5] * 5, task="lone")]
    rows = study(episodes).tables["Table 3: recovery by family"].rows
    values = [rows["task"][name].value for name in ("Episodes", "With a gain", "Test queries", "Explicit", "routing")]
    assert values == pytest.approx([2, 1, 80, 0.35, 1])
    assert (rows["task"]["routing"].interval, rows["lone"]["routing"].interval) == (None, (-0.5, 1.5))


def test_picks_are_marked_on_test():
    episodes = [
        observation(0, (0.8, 1, 0.8, 1, 0)),
        observation(1, (0.2, 0.8, 0.2, 0.8, 0)),  # the rule is wrong, and confirmation mends it
        observation(2, [0.2] * 5, oracle_recovery=0),  # both rightly abstain
        observation(3, [0.6] * 5, validation=[1] * 5),  # both are misled
        observation(4, [0] * 5, gain=0.14),
        observation(5, [0] * 5, alpha=0.5, task="controlled"),
    ]
    rows = study(episodes).tables["The selector"].rows
    found = {name: [each.value for each in row.values()] for name, row in rows.items()}
    assert found["The rule"] == pytest.approx([0.5, 1, (10 + 30 + 0 + 0) / 4, 103 / 4])
    assert found["The rule, confirmed"] == pytest.approx([0.75, 1, (10 + 0 + 0 + 0) / 4, 107 / 4])
    assert found["The best family on test"] == pytest.approx([0.5, 0, 0, 12 / 4])
    assert found["Always local_static"][0] == 0.25
    assert found["Always explicit"][:2] == [0.5, 4]
    assert replace(study(episodes), target=0.5).tables["The selector"].rows["The rule, confirmed"]["Right"].value == 1


def test_a_saved_study_gives_the_same_tables_and_loses_no_earlier_ones(planted, tmp_path):
    planted.save(tmp_path)
    iv.Study.load(tmp_path).save(tmp_path)
    assert not (tmp_path / "earlier").exists()
    replace(planted, observations=planted.observations[:1]).save(tmp_path)
    assert sorted(path.name for path in (tmp_path / "earlier/1").iterdir()) == sorted(FILES)
    assert str(iv.Study.load(tmp_path / "earlier/1")) == str(planted) != str(iv.Study.load(tmp_path))


def test_figures_show_each_episode(planted):
    figures = planted.figures()
    points = figures["figure3"].axes[0].collections[0].get_offsets()
    assert points.tolist() == [
        [each.evidence.sharedness, each.recovery("local_static")] for each in planted.observations
    ]
    for ax in figures["figure4"].axes:
        x, y = ax.collections[0].get_offsets().data.T
        assert x == pytest.approx(y) and x.mean() == pytest.approx(0)
        assert ax.get_title() == "partial ρ = 1.00 (1.00 to 1.00)\nn = 30"


def test_users_text_stays_text(tmp_path):
    text = "=1+1 | <b>x</b> $\\a_{ $"
    study([replace(observation(0, [1] * 5, task=text), model=text)]).save(tmp_path)
    for name in ("tables.csv", "episodes.csv"):
        cells = {cell for row in csv.reader((tmp_path / name).read_text().splitlines()) for cell in row}
        assert f"'{text}" in cells and text not in cells
    assert r"=1+1 \| \<b\>x\</b\>" in (tmp_path / "tables.md").read_text()
    assert text.rpartition("/")[2] in "".join(ElementTree.parse(tmp_path / "figure3.svg").getroot().itertext())


def test_a_line_break_in_a_name_begins_no_cell_and_underscores_no_emphasis(tmp_path):
    names = "a\r=1+1", "b\n=1+1", "__init__", "one_two"
    study(observation(0, [1] * 5, task=name) for name in names).save(tmp_path)
    with (tmp_path / "episodes.csv").open(newline="") as file:
        assert tuple(row["task"] for row in csv.DictReader(file)) == names
    assert all(each in (tmp_path / "tables.md").read_text() for each in (r"\_\_init\_\_", "one_two"))


def test_follow_ups_are_counted():
    each = observation(0, [1] * 5, alpha=0)
    tables = study([each, replace(each, seed=1, followed=["local_conditional", "routing"])]).tables
    assert tables["Table 1: compactness"].rows["task, α = 0"]["With a follow-up"].value == 1
    assert "In 0 of the 2 episodes the static" in tables["Table 2: recovery on task"].note
    assert "Of the 10 edits, 2 have" in tables["Table 3: recovery by family"].note


def test_a_study_of_nothing_is_refused():
    with pytest.raises(iv.IntervError, match="at least one episode"):
        study([])
