"""Reads runs of format 1, which had no inventory and kept their weights through Orbax."""

import contextlib
import json
import math
import re
import zlib
from pathlib import Path

import numpy as np

from dopamine_memento.store import storage
from dopamine_memento.store.inventory import (
    EXPERIENCE,
    Inventory,
    iteration_in,
    position,
    segment_name,
)

PARTS = ("agent", "envs", "plateaus", "progress")
# All that Orbax wrote in a folder of weights, the innermost first.
ORBAX_FILES = (
    *(
        f"{folder}{name}"
        for folder in ("ocdbt.process_0/", "")
        for name in (f"d/{'[0-9a-f]' * 32}", "d", "manifest.ocdbt")
    ),
    *("ocdbt.process_0", "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"),
)


def find_inventory(run: Path) -> Inventory:
    """A checkpoint is the run's own if the run's logs lead to it."""
    root = run / "checkpoints"
    names = sorted(_names_in(root, r"iteration-[0-9]{6,}-step-[0-9]{12}"), key=position)
    if (run / "metrics.jsonl").exists():
        names = [name for name in names if _agrees_with_logs(root / name, run)]
    replay = set()
    for name in names:
        with contextlib.suppress(storage.DamagedFileError, KeyError, TypeError):
            segments = storage.read_json(root / name / "checkpoint.json")["segments"]
            replay |= {segment_name(*rows) for rows in segments}
    policies = _names_in(run / "policies", "iteration-[0-9]{6}")
    return Inventory(
        checkpoints=names,
        replay=sorted(replay),
        policies=[p for p in policies if names and iteration_in(p) < iteration_in(names[-1])],
        replay_dropped=(root / "replay_dropped").exists()
        and not all((root / EXPERIENCE / name).exists() for name in replay),
        began_in_format_1=True,
    )


def _names_in(folder: Path, pattern: str) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if re.fullmatch(pattern, path.name))


def _rows(log: Path) -> list[bytes]:
    return storage.without_mark(log.read_bytes()).strip().splitlines() if log.exists() else []


def _agrees_with_logs(checkpoint: Path, run: Path) -> bool:
    """No two runs end an iteration in the same microsecond of training."""
    metrics, iterations = _rows(run / "metrics.jsonl"), iteration_in(checkpoint.name)
    with contextlib.suppress(storage.DamagedFileError, LookupError, ValueError, TypeError):
        logged = json.loads(metrics[iterations - 1])["training_seconds"] if iterations else 0
        saved = storage.load_tree(checkpoint / "progress.npz")["first_second"]
        return math.isclose(logged, saved, rel_tol=0, abs_tol=1e-6)
    # The run's own damage is reported by whatever reads it. The second log shows a cut first one.
    return iterations <= max(len(metrics), len(_rows(run / "checksums.jsonl")))


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Through Orbax's storage layer alone, so nothing that the files name is imported."""
    import tensorstore

    try:
        with storage.plain_path(path) as plain:
            store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{plain}/"}}
            keys = tensorstore.KvStore.open(store).result().list().result()
            arrays = {}
            for name in sorted({key.decode().rpartition("/")[0] for key in keys}):
                spec = {"driver": "zarr", "kvstore": store | {"path": f"{name}/"}}
                arrays[name] = tensorstore.open(spec, read=True).result().read().result()
    except (ValueError, LookupError) as error:
        raise storage.DamagedFileError(path, "its arrays cannot be read") from error
    stored = arrays.pop("checksum", np.zeros(0))
    found = [zlib.crc32(array.ravel().view(np.uint8).data) for array in arrays.values()]
    if not arrays or stored.tolist() != found:
        raise storage.DamagedFileError(path, "its checksum does not match")
    renamed = {re.sub(r"^agent\.online\.", "agent.params.", k): v for k, v in arrays.items()}
    return {
        re.sub(r"(?<=agent\.)network\.|agent\.(?=reward_m)", "", k): v for k, v in renamed.items()
    }
