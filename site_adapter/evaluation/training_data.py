"""Detects home's training data at a site, where it would otherwise be reported as an external validation.

A bundle contains no patient-level data, so the data is identified by its sampling noise. Within each period, a hash
of the prediction time splits the nodes in two, and one bit records which half has the larger random projection of the
features. Home's data reproduces every bit, a subset of it reproduces most, and another hospital matches half.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from bundle.arrays import Floats, Integers, Mask
from bundle.card import Fingerprint
from bundle.errors import DataError
from bundle.limits import MIN_PATIENTS, round_count
from bundle.loading import Model
from bundle.schema import FeatureSchema, NumberEncoding
from site_adapter.features.dataset import NodeDataset

_DAY = 86_400_000_000  # in microseconds, the unit of `NodeDataset.times`
_MAX_PERIODS = 64
_MIN_MEAN_PERIOD_PATIENTS = 50
_BITS_PER_PERIOD = 32
_FALSE_POSITIVE_RATE = 1e-6
# Two hospitals with identical prediction times share any calendar effect on the case mix. That is negligible for
# single stays, but visible in the mean of a whole day's stays, as when times are dates only.
_MIN_AGREEMENT = 0.6
_MIN_AGREEMENT_WITH_TIED_TIMES = 0.85
_TIED_NODES_PER_TIME = 3
_MIN_PERIOD_DAYS_WITH_TIED_TIMES = 16  # each weekday must occur twice, or centring by weekday leaves no variation
# A bundle without a fingerprint has quantile ranks that are exact to four decimals.
_RANK_TOLERANCE = 0.6e-4
_MIN_KNOTS = 10
_MAX_RANK_FEATURES = 5


@dataclass(frozen=True)
class TrainingData:
    """A detection of home's training data in a dataset."""

    rows: Mask
    """The nodes within the training period. The mask may extend one fingerprint period too far."""
    reason: str


def detect_training_data(model: Model, dataset: NodeDataset) -> TrainingData | None:
    if model.task.equations and not model.task.training.adapt:
        return None  # a published equation was not trained on home's data
    if model.card.fingerprint:
        return _match_fingerprint(model.card.fingerprint, model.schema, dataset)
    return _match_quantile_ranks(model, dataset)


def reject_training_data(model: Model, dataset: NodeDataset) -> None:
    """Raise DataError if `dataset` contains training data. Even home's later stays must not be pooled as a site."""
    if detection := detect_training_data(model, dataset):
        raise DataError(
            f"The extract is home's own training data: {detection.reason}. `share` expects another hospital's "
            "extract, so no summary was written. For home's results on held-out stays, see the model card."
        )


def compute_fingerprint(schema: FeatureSchema, dataset: NodeDataset) -> Fingerprint:
    """Compute at most one bit per `MIN_PATIENTS` patients of each period. Each bit depends on all of its patients."""
    patient_count = round_count(len(np.unique(dataset.patients)))
    period_count = np.clip(patient_count // _MIN_MEAN_PERIOD_PATIENTS, 1, _MAX_PERIODS)
    first_day, last_day = np.quantile(dataset.times / _DAY, [0.01, 0.99])
    min_days = _MIN_PERIOD_DAYS_WITH_TIED_TIMES if _has_tied_times(dataset.times) else 1
    # Periods are a power of two days long and count from 1970, so that their boundaries reveal no patient's dates.
    days = 2 ** int(np.ceil(np.log2(max((last_day - first_day) / period_count, min_days))))
    bits = {}
    for period, rows, contrasts in _compute_contrasts(schema, dataset, days):
        period_patient_count = len(np.unique(dataset.patients[rows]))
        if period_patient_count >= MIN_PATIENTS:
            bit_count = round_count(period_patient_count) // MIN_PATIENTS
            bits[period] = "".join(np.where(contrasts[:bit_count] > 0, "1", "0"))
    return Fingerprint(days=days, bits=bits)


def _match_fingerprint(fingerprint: Fingerprint, schema: FeatureSchema, dataset: NodeDataset) -> TrainingData | None:
    rows = np.isin(dataset.times // (fingerprint.days * _DAY), list(fingerprint.bits))
    if not rows.any():
        return None
    matches = [
        (contrast > 0) == (bit == "1")
        for period, _, contrasts in _compute_contrasts(schema, dataset[rows], fingerprint.days)
        for bit, contrast in zip(fingerprint.bits[period], contrasts, strict=False)
        if contrast
    ]
    match_count = int(sum(matches))
    min_agreement = _MIN_AGREEMENT_WITH_TIED_TIMES if _has_tied_times(dataset.times[rows]) else _MIN_AGREEMENT
    if not matches or match_count < min_agreement * len(matches):
        return None
    if bdtrc(match_count - 1, len(matches), 0.5) > _FALSE_POSITIVE_RATE:
        return None
    evidence = f"its chance ups and downs match home's {match_count} times in {len(matches)}"
    return TrainingData(rows, f"{evidence}, where another hospital's would match half the time")


def _has_tied_times(times: Integers) -> bool:
    return len(times) >= _TIED_NODES_PER_TIME * len(np.unique(times))


def _compute_contrasts(
    schema: FeatureSchema, dataset: NodeDataset, period_days: int
) -> Iterator[tuple[int, Integers, Floats]]:
    """Yield each period, its row indices, and for each bit the difference between the two halves' projections."""
    times = dataset.times
    projections = dataset.encode_features(schema) @ _hash_to_signs(np.arange(schema.width))
    for period, rows in pd.Series(times).groupby(times // (period_days * _DAY)).indices.items():
        # Seasonal and weekday effects are similar at every hospital, so centring removes them.
        centred = projections[rows].astype(float)
        weekdays = times[rows] // _DAY % 7
        for weekday in np.unique(weekdays):
            centred[weekdays == weekday] -= centred[weekdays == weekday].mean(axis=0)
        yield int(period), rows, (centred * _hash_to_signs(times[rows])).sum(axis=0).round(4)


def _hash_to_signs(keys: Integers) -> Floats:
    """Return a (keys, bits) array of 1 and -1. Bundles depend on it, so it must never vary by platform or release."""
    digests = np.frombuffer(b"".join([sha256(b"%d" % key).digest() for key in keys.tolist()]), np.uint8)
    bits = np.unpackbits(digests.reshape(len(keys), sha256().digest_size), axis=1, count=_BITS_PER_PERIOD)
    return bits.astype(np.float32) * 2 - 1


def _match_quantile_ranks(model: Model, dataset: NodeDataset) -> TrainingData | None:
    """Detect the complete training data, with or without later stays. A subset is not detected."""
    encodings = {
        name: encoding
        for name, encoding in model.schema.features.items()
        if isinstance(encoding, NumberEncoding) and len(encoding.knots) >= _MIN_KNOTS and name in dataset.values
    }
    names = sorted(encodings, key=lambda name: -len(encodings[name].knots))[:_MAX_RANK_FEATURES]
    min_row_count = max(model.card.nodes - MIN_PATIENTS, 1)
    for row_count in range(min_row_count, min(model.card.nodes + MIN_PATIENTS, len(dataset)) + 1):
        latest = dataset.values[names].iloc[:row_count].groupby(dataset.patients[:row_count]).last()
        matching = [name for name in names if _has_same_ranks(latest[name].dropna().to_numpy(float), encodings[name])]
        if 2 * len(matching) > len(names):
            return TrainingData(np.arange(len(dataset)) < row_count, f"it has exactly home's values of '{matching[0]}'")
    return None


def _has_same_ranks(values: Floats, encoding: NumberEncoding) -> bool:
    """Compare the mid-ranks of the knots, except the first and last, which the encoding clips."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, encoding.knots, "left") + np.searchsorted(ordered, encoding.knots, "right")) / 2
    return bool(np.abs(ranks / max(len(ordered), 1) - encoding.ranks)[1:-1].max() < _RANK_TOLERANCE)
