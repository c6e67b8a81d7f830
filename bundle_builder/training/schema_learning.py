"""Learns the feature schema from home's nodes, deriving every statistic from rounded counts."""

from datetime import timedelta

import numpy as np
import pandas as pd
from sklearn.utils.extmath import randomized_svd

from bundle.arrays import Floats
from bundle.code_group import compute_idf
from bundle.limits import MIN_PATIENTS, ROUNDING, round_count
from bundle.schema import CategoryEncoding, Encoding, FeatureSchema, ImageEncoding, NumberEncoding, TextEncoding
from bundle.task import Task
from bundle_builder.model.disclosure import compute_rounded_share
from site_adapter.config.site import Edges
from site_adapter.features.cohort.sampling import sample_one_node_per_stay
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import tokenize_texts

_MAX_KNOTS = 100
_MIN_RANK = 0.001  # so that no normal score is far beyond 3
_MAX_KNOT_SHIFT = 5  # the number of patients' values that rounding may move a knot past
_MAX_KNOT_DIGITS = 6
_MAX_WORDS = 256
_MAX_COMPONENTS = 64
_MAX_IMAGES_PER_PATIENT = 2  # a patient with many would otherwise dominate a component
_MAX_IMAGES = 20_000  # the latest, as a bound on time and memory


def learn_schema(task: Task, dataset: NodeDataset, edges: Edges) -> FeatureSchema:
    values = dataset.values
    patients = pd.Series(dataset.patients)
    outcome_rates = {
        name: compute_rounded_share(pd.Series(labels.values == 1)[labels.known], patients[labels.known])
        for name, labels in dataset.labels.items()
        if labels.known.any()
    }
    if task.schedule:  # a site's checks sample in the same way
        values = values.iloc[sample_one_node_per_stay(dataset.nodes)]
    features: dict[str, Encoding] = {}
    for name, feature in task.features.items():
        column = values[name] if name in values else pd.Series(np.nan, values.index)
        missing_rate = compute_rounded_share(column.isna(), patients[column.index])
        column = column.dropna()
        if feature.encoding == "category":
            features[name] = CategoryEncoding(missing_rate=missing_rate, shares=learn_shares(column, patients))
        elif feature.encoding == "image":
            features[name] = _learn_image_encoding(dataset.images, patients[column.index], missing_rate)
        elif feature.encoding == "text":
            features[name] = TextEncoding(missing_rate=missing_rate, idf=learn_idf(column.astype("str"), patients))
        else:
            knots, ranks = learn_quantiles(column.groupby(patients).last())
            features[name] = NumberEncoding(missing_rate=missing_rate, knots=knots, ranks=ranks)
    codes_from = min(edges.windows[0], timedelta(0))
    return FeatureSchema(features=features, codes_from=codes_from, outcome_rates=outcome_rates)


def learn_shares(column: pd.Series, patients: pd.Series) -> dict[str, float]:
    """Return the share of each category that enough patients have.

    >>> learn_shares(pd.Series(["a"] * 58 + ["b"] * 23 + ["rare"] * 10), pd.Series(range(91)))
    {'a': 0.75, 'b': 0.25}
    """
    counts = _count_shareable_items(column, patients).sort_index()
    return {str(value): float(count / counts.sum()) for value, count in counts.items()}


def learn_idf(texts: pd.Series, patients: pd.Series) -> dict[str, float]:
    """Return the inverse document frequency of the most frequent words that enough patients have."""
    counts = _count_shareable_items(tokenize_texts(texts), patients).iloc[:_MAX_WORDS].sort_index()
    return {str(word): float(compute_idf(count, round_count(len(texts)))) for word, count in counts.items()}


def _count_shareable_items(items: pd.Series, patients: pd.Series) -> pd.Series:
    """Return the rounded count of each item that at least MIN_PATIENTS patients have, in descending order."""
    grouped = patients[items.index].groupby(items.array)
    counts = grouped.size()[grouped.nunique() >= MIN_PATIENTS]
    return counts.map(round_count).sort_values(ascending=False, kind="stable")


def _learn_image_encoding(embeddings: Floats, patients: pd.Series, missing_rate: float) -> ImageEncoding:
    """Fit at most one principal component per 11 patients, so that they neither overfit nor span a patient's image.

    `patients` is indexed by the rows of `embeddings` that have an image.
    """
    min_patient_count = round_count(patients.nunique()) - ROUNDING // 2
    component_count = min(_MAX_COMPONENTS, min_patient_count // MIN_PATIENTS, embeddings.shape[1])
    if component_count < 1:
        return ImageEncoding(missing_rate=missing_rate, mean=[0.0] * embeddings.shape[1], components=[], spread=0)
    rows = patients.groupby(patients).head(_MAX_IMAGES_PER_PATIENT).index[-_MAX_IMAGES:]
    sample = embeddings[rows].astype(float)
    mean = sample.mean(axis=0)
    _, scales, vectors = randomized_svd((sample - mean) / np.sqrt(len(sample)), component_count, random_state=0)
    is_significant = scales > 1e-4 * scales[0]
    components = (vectors[is_significant] / scales[is_significant, None]).astype(np.float32).astype(str).astype(float)
    spread = float(np.sqrt(sample.var(axis=0).sum()))
    return ImageEncoding(
        missing_rate=missing_rate, mean=mean.round(6).tolist(), components=components.tolist(), spread=spread
    )


def learn_quantiles(values: pd.Series) -> tuple[list[float], list[float]]:
    """Return rounded knots at least 20 patients apart, and the rank of each from rounded counts.

    Knot positions depend only on the rounded total, since their spacing would otherwise disclose the exact one.

    >>> learn_quantiles(pd.Series(range(1, 81)))
    ([11.0, 40.0, 70.0], [0.25, 0.5, 0.75])
    """
    ordered = np.sort(values.to_numpy(float))
    total = round_count(len(ordered))
    if total < 2 * ROUNDING:
        return [], []
    interior = ordered[MIN_PATIENTS - 1 : 1 - MIN_PATIENTS]  # each has 11 patients at or beyond it, on both sides
    target_counts = np.linspace(ROUNDING, total - ROUNDING, min(_MAX_KNOTS, total // ROUNDING - 1))
    indices = [0, *(round_count(count) - MIN_PATIENTS for count in target_counts[1:-1]), len(interior) - 1]
    knots = np.unique([_round_knot(interior, index) for index in indices])
    midranks = (np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")) / 2
    min_count = max(ROUNDING, round_count(_MIN_RANK * total))
    counts = np.clip(list(map(round_count, midranks)), min_count, total - min_count)
    return knots.tolist(), (counts / total).tolist()


def _round_knot(ordered: Floats, index: int) -> float:
    """Return `ordered[index]` with the fewest significant digits that keep it within the range of adjacent values.

    A mean of adjacent values would disclose counts: 87.2727 is eight patients aged 87 and three aged 88.
    """
    window = ordered[max(index - _MAX_KNOT_SHIFT, 0) : index + _MAX_KNOT_SHIFT + 1]
    for digits in range(1, _MAX_KNOT_DIGITS):
        # An outermost knot has adjacent values on one side only, so its own rounding may fall outside the window.
        rounded = [float(f"{value:.{digits}g}") for value in (ordered[index], *window)]
        if candidates := [value for value in rounded if window[0] <= value <= window[-1]]:
            return min(candidates, key=lambda value: abs(value - ordered[index]))
    return float(f"{ordered[index]:.{_MAX_KNOT_DIGITS}g}")
