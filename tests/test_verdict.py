"""A diagnosis names a cause only where the returns show one."""

import copy
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dopamine_memento import UserError
from dopamine_memento.reports.verdict import judge
from dopamine_memento.store import records, storage
from dopamine_memento.store.run_directory import DiagnosisLayout, RunDirectory, SweepLayout
from tests import false_claims

SEEDS = st.integers(0, 2**32)


def measured(returns, parent=10, best=10, averaging=0):
    """Every episode of a replicate has the same return, so only the replicates are noisy."""
    replicates = {
        name: [{"late": [[x] * 2] * 4, "plain": [x] * 2, "averaged": [x + averaging]} for x in own]
        for name, own in returns.items()
    }
    return false_claims.measurement(replicates, [parent] * 4, [best] * 4)


def test_a_gain_and_its_interval_by_hand():
    record = judge(
        measured({"continued": (9, 10, 11), "calm": (14, 15, 16), "explore": (9, 10, 11)})
    )
    # Each variance is 1, on 6 degrees of freedom in all. After calm passes, two forks are left.
    margin = stats.t.isf(0.02 / 2, 6) * math.sqrt(2 / 3)
    calm, explore = record["forks"]["calm"], record["forks"]["explore"]
    assert record["causes"] == ["update_noise"] and record["confidence"] == pytest.approx(0.98)
    assert (calm["returns"], calm["gain"], calm["gain_percent"]) == ([14, 15, 16], 5, 50)
    assert (calm["gain_low"], calm["gain_high"]) == pytest.approx((5 - margin, 5 + margin))
    assert (explore["verdict"], explore["largest_gain_allowed"]) == ("open", pytest.approx(margin))
    # The parent counts as one more replicate, and the comparison has 4 degrees of freedom.
    margin = stats.t.isf(0.02 / 2, 4) * math.sqrt(1 + 1 / 3)
    assert record["forks"]["continued"]["gain_high"] == pytest.approx(margin)


def test_a_parent_that_averages_gets_no_credit_for_averaging():
    measurement = measured({"continued": (9, 10, 11), "calm": (9, 10, 11)}, best=15, averaging=5)
    measurement["parent"]["averages"] = True
    record = judge(measurement)
    assert record["best"]["gain"] == 0 and not record["averaging"]["helped"]


def test_the_best_agent_is_compared_with_the_final_plain_weights_of_continued():
    data = measured({"continued": (9, 10, 11), "calm": (9, 10, 11)}, best=18)
    for replicate in data["forks"]["continued"]["replicates"]:
        replicate["plain"] = [replicate["plain"][0] + 2]
    best = judge(data)["best"]
    assert (best["mean"], best["baseline"], best["gain_percent"]) == (18, 12, 50)
    assert best["gain_low"] == pytest.approx(6 - stats.t.isf(0.025, 2) / math.sqrt(3))


@pytest.mark.parametrize(
    ("calm", "verdict"),
    [(105, "named"), (104, "too_small"), (100, "ruled_out"), (90, "worse")],
)
def test_a_clear_gain_must_also_be_large_enough(calm, verdict):
    returns = {"continued": (99.9, 100, 100.1), "calm": (calm - 0.1, calm, calm + 0.1)}
    record = judge(measured(returns, parent=100))
    assert record["forks"]["calm"]["verdict"] == verdict
    assert record["causes"] == ["update_noise"] * (verdict == "named")


def test_split_is_compared_with_practice_and_causes_are_in_order_of_gain():
    low, high = (19, 20, 21), (49, 50, 51)
    record = judge(measured({"continued": low, "practice": high, "split": high}))
    assert record["causes"] == ["practice", "still_learning"]


@pytest.mark.parametrize("baseline", [-10, 0])
def test_there_is_no_percentage_of_a_baseline_that_is_not_positive(baseline):
    around = np.array([-1.0, 0, 1]) + baseline
    record = judge(measured({"continued": around, "calm": around + 9}, parent=baseline))
    assert record["causes"] == ["update_noise"] and record["forks"]["calm"]["gain_percent"] is None


def test_equal_returns_neither_name_a_cause_nor_rule_one_out():
    record = judge(measured({"continued": (0.3,) * 3, "calm": (0.1 + 0.2,) * 3}, parent=0.3))
    assert not record["causes"] and not record["averaging"]["helped"]
    for fork in record["forks"].values():
        assert (fork["verdict"], fork["largest_gain_allowed"]) == ("open", None)


def test_averaging_is_judged_in_pairs_and_names_no_cause():
    record = judge(measured({"continued": (1, 10, 19), "calm": (1, 10, 19)}, averaging=1))
    assert record["averaging"]["helped"] and not record["causes"]


def test_the_replicates_that_it_asks_for_do_settle_the_gain():
    returns = {"continued": (9, 10, 11), "calm": (11, 12, 13)}
    needed = judge(measured(returns))["forks"]["calm"]["replicates_needed"]
    more = {name: own * (needed // 3) for name, own in returns.items()}
    assert 3 < needed < 12 and judge(measured(more))["causes"] == ["update_noise"]


@pytest.mark.parametrize(
    ("returns", "complaint"),
    [
        ({"calm": (1, 2)}, "needs the fork 'continued'"),
        ({"continued": (1,)}, "at least 2 replicates"),
        ({"continued": (1, math.nan)}, "missing or not finite"),
        ({"continued": (1, 2), "split": (1, 2)}, "no practice to be compared with"),
    ],
)
def test_measurements_that_allow_no_verdict_are_refused(returns, complaint):
    with pytest.raises(UserError, match=complaint):
        judge(measured(returns))


def random_diagnosis(seed):
    rng = np.random.default_rng(seed)
    gains, spreads = ({name: rng.choice([0, 1, 6]) for name in false_claims.FORKS} for _ in "ab")
    shape = {"replicates": int(rng.integers(2, 5)), "forks": int(rng.integers(1, 7))}
    return false_claims.diagnosis(rng, gains, spreads, wobble=rng.choice([0, 1]), **shape)


@given(SEEDS)
def test_a_cause_is_named_exactly_if_its_interval_is_above_zero(seed):
    data = random_diagnosis(seed)
    before, record = copy.deepcopy(data), judge(data)
    records.check(record, records.DiagnosisRecord)
    assert data == before and record["confidence"] >= 0.95
    assert set(record["causes"]) == {
        f["cause"] for f in record["forks"].values() if f["gain_low"] > 0
    }


@given(SEEDS, st.sampled_from([1e-3, 1, 1e4]), st.sampled_from([-50, 0, 1000]))
def test_the_verdict_depends_on_neither_the_units_nor_the_order_of_forks(seed, scale, shift):
    def moved(value):
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in reversed(value.items())}
        if isinstance(value, list):
            return [moved(inner) for inner in value]
        return scale * (value + shift) if isinstance(value, float) else value

    data = random_diagnosis(seed)
    record, other = judge(data), judge(moved(data))
    assert other["causes"] == record["causes"]
    for name, fork in record["forks"].items():
        assert other["forks"][name]["gain_high"] == pytest.approx(scale * fork["gain_high"])


@pytest.mark.parametrize("case", ["equal spreads", "calm quiet", "continued wide", "collapses"])
def test_false_claims_are_rare(case):
    # With so few trials, a true rate of 5% measures up to 7.5%. The docs have the longer runs.
    assert max(false_claims.verdicts(false_claims.NULLS[case], 300).values()) <= 0.075


def test_a_true_cause_is_usually_found():
    assert false_claims.verdicts(false_claims.EFFECTS["calm gains 6"], 100)["found"] >= 0.9


def test_a_verdict_is_stored_and_other_commands_keep_out_of_its_folder(tmp_path):
    record, layout = judge(random_diagnosis(0)), DiagnosisLayout(tmp_path)
    layout.config.touch()
    for check in (RunDirectory(tmp_path).check_unclaimed, SweepLayout(tmp_path).check_ours):
        with pytest.raises(UserError, match="already holds a diagnosis"):
            check()
    storage.write_json(layout.record, record)
    assert layout.read_record() == record
