"""The learning curves that ship in `baselines/`."""

import pandas as pd

from dopamine_memento.store import storage


def load_baselines() -> pd.DataFrame:
    """A row per iteration of each run, with the command, commit and hardware that made it."""
    tables = []
    for path in sorted(storage.shipped_folder("baselines", "baselines").glob("*.json")):
        run = storage.read_json(path)
        tables.append(pd.DataFrame(run.pop("curve")).assign(run=path.stem, **run))
    return pd.concat(tables, ignore_index=True)
