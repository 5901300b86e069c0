"""How soon Memento matches what longer training gained (Fedus et al. 2020, section 4)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_memento.reports import statistics
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.study import Study, Variant


class CatchUp(NamedTuple):
    """Gains are the paper's measure in percent: medians over games, with start scores counted."""

    memento: str
    longer: str
    gain: float  # Of the longer run.
    longer_frames: float  # Beyond the parent's.
    frames: float | None  # Of Memento's own, from which on it stayed at that gain or above.
    is_by_start_score: bool

    def describe(self) -> str:
        gain = statistics.format_number(self.gain, signed=True)
        text = f"{self.longer} gained {gain}% in {self.longer_frames:,.0f} more frames"
        if not self.gain > 0:
            return f"{text}, so {self.memento} had no gain to match."
        if self.is_by_start_score:
            return f"{text}. The start score of {self.memento} matches that before any training."
        if self.frames is None:
            return f"{text}. {self.memento} ended below that."
        return f"{text}. {self.memento} reached and kept that gain after {self.frames:,.0f} frames."


def _longer_variants(study: Study, memento: Variant) -> Iterator[tuple[Variant, float]]:
    """Its parents' controls and longer runs of its parents' settings, with their extra frames."""
    parents = {study.parent_of(run) for run in memento.scored_runs} - {None}
    for variant in study.variants:
        runs = variant.scored_runs
        if runs and (forked := [r for r in runs if study.forked_from.get(r) in parents]):
            yield variant, float(np.mean([r.frames - study.forked_from[r].frames for r in forked]))
        elif runs and parents and not variant.role:
            base = min(study.baselines, key=variant.distance)
            differing = {key for key, _ in variant.settings.items() ^ base.settings.items()}
            if differing == {"Runner.num_iterations"} and parents & set(base.scored_runs):
                ours, theirs = (np.mean([r.frames for r in v.scored_runs]) for v in (variant, base))
                if ours > theirs:
                    yield variant, float(ours - theirs)


def catch_ups(study: Study, comparisons: Sequence[Comparison]) -> Iterator[CatchUp]:
    of_training = {study.variants[c.variant_number]: c for c in comparisons if c.runs}
    for memento, fast in of_training.items():
        if not fast.runs[0].memento or fast.runs[0] in study.forked_from:
            continue
        for longer, extra_frames in _longer_variants(study, memento):
            slow = of_training.get(longer)
            if not (slow and (games := sorted(set(slow.games) & set(fast.games)))):
                continue
            gain, ours = slow.on(games).median().value, fast.on(games)
            curve = ours.median_curve()
            frames = curve["frames"] - np.mean([run.frames_before for run in ours.runs])
            holds = (curve["median_percent"] >= gain)[::-1].cummin()[::-1]
            starts = [
                [run.memento["start_score"] for run in ours.runs if run.memento and run.game == g]
                for g in games
            ]
            at_start = statistics.improvements(starts, [ours.baselines[game] for game in games])
            yield CatchUp(
                memento.label,
                longer.label,
                gain,
                extra_frames,
                float(frames[holds].iloc[0]) if holds.any() else None,
                bool(min(statistics.median(at_start).value, curve["median_percent"].min()) >= gain),
            )
