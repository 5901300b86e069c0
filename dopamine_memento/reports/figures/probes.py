"""What the probes measured through training."""

import pandas as pd

from dopamine_memento.reports.figures import style
from dopamine_memento.reports.measurements import are_alike
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.study import Study, Variant

MAX_GAMES = 3  # With more, the games share their panels.
# By column: a title, and the factor that makes a percentage of a share.
_PROBES = {
    "others_change": ("Other contexts' loss (% change)", 100),
    "own_change": ("Own context's loss (% change)", 100),
    "alignment": ("Gradient alignment", 1),
    "churn": ("Policy churn (%)", 100),
    "dormant_share": ("Dormant units (%)", 100),
    "feature_rank": ("Feature rank", 1),
}


def _line_of(run: Run, variant: Variant) -> str:
    """Empty for a run that joins its variant's mean."""
    peers = [peer for peer in variant.originals if peer.last_probe and peer.game == run.game]
    is_seed = run.finished and are_alike([peer for peer in peers if peer.finished], "probe")
    return "" if is_seed else run.name


def probe_curves(study: Study) -> style.Chart:
    """A panel for each probe and game, with a line for each variant."""
    tables = [
        study.on_one_axis(run, run.probe_values).assign(
            game=run.game,
            variant=variant.label,
            run=run.name,
            alone=_line_of(run, variant),
        )
        for variant in study.variants
        for run in variant.originals
        if run.last_probe
    ]
    if not tables:
        raise style.NothingToDrawError("These runs have no probes: train with probes.gin.")
    values = pd.concat(tables).melt(
        ["game", "variant", "run", "alone", "iteration", "frames"], list(_PROBES), "probe"
    )
    numbers = style.over_seeds(values, "value", ["game", "variant", "alone", "probe"])
    lines = numbers
    if numbers["game"].nunique() > MAX_GAMES:
        finished = numbers[numbers["alone"] == ""].groupby(["variant", "probe", "iteration"])
        lines = finished[["frames", "mean"]].median().reset_index()
        lines = lines.assign(game="", alone="", standard_error=float("nan"))
    games = sorted(lines["game"].unique())
    chart, grid = style.panels(numbers, len(games) * len(_PROBES), 3, 3.3, 2.4)
    looks = style.looks([variant.label for variant in study.variants])
    places = {(game, probe): None for game in games for probe in _PROBES}
    axes_of = dict(zip(places, grid, strict=True))
    for (game, probe, variant, alone), line in lines.groupby(["game", "probe", "variant", "alone"]):
        factor, look = _PROBES[str(probe)][1], looks[str(variant)]
        style.band(axes_of[str(game), str(probe)], line, look, bool(alone), factor)
    for (game, probe), axes in axes_of.items():
        style.frames_axis(axes)
        title = f"{game}\n" * (len(games) > 1) + _PROBES[probe][0]
        axes.set_title(style.plain(title), fontsize="medium")
    style.legend_of(chart, {label: looks[label] for label in dict.fromkeys(lines["variant"])})
    return chart
