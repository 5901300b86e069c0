"""A diagnosis names a cause only where the returns show one."""

import numpy as np

from dopamine_memento.reports.verdict import judge
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import DiagnosisLayout
from tests import false_claims


def test_a_verdict_is_stored_and_read_back(tmp_path):
    record = judge(false_claims.diagnosis(np.random.default_rng(0), gains={"calm": 10}))
    layout = DiagnosisLayout(tmp_path)
    storage.write_json(layout.record, record)
    assert layout.exists and layout.read_record() == record
    assert record["causes"] == ["update_noise"]
