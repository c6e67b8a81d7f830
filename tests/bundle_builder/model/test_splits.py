import numpy as np
import pandas as pd

from bundle_builder.model import splits


def test_periods_are_successive_and_share_no_patient():
    rng = np.random.default_rng(0)
    patients = rng.integers(600, size=1_000)
    period = splits.split_patients_by_time(patients, rng)
    included = pd.DataFrame({"patient": patients, "period": period})[period != splits.EXCLUDED]
    assert included.period.is_monotonic_increasing
    assert set(included.groupby("patient").period.nunique()) == {1}
    assert set(included.patient) == set(patients)
