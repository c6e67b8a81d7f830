"""The small-count audit: no part of a bundle may be estimated from a few patients, or disclose their number.

The audit recounts the patients behind each part from the run's nodes, and checks that statistics lie on their grids.
It also tries to recover counts as a reader of the bundle could. A share is a count over a total, so it is consistent
with only some totals. Shares are safe if rounded counts reproduce them exactly. Otherwise every total is tried, and
the audit reports what the consistent ones disclose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np
import onnx
import pandas as pd

from bundle.archive import get_network_member_name
from bundle.arrays import Floats, Integers
from bundle.card import Card
from bundle.errors import DataError
from bundle.limits import MIN_PATIENTS, ROUNDING
from bundle.loading import Model
from bundle.schema import CategoryEncoding, FeatureSchema, ImageEncoding, NumberEncoding, TextEncoding
from bundle_builder.model import disclosure
from bundle_builder.model.disclosure import COOCCURRENCE_DECIMALS, MIN_GROUPS_PER_TOPIC, VECTOR_DECIMALS, round_to_grid
from bundle_builder.model.splits import FOLD_COUNT
from bundle_builder.training.run_directory import TrainingRun
from site_adapter.features.encoding import tokenize_texts

_MAX_LEAKS_SHOWN = 5
_LEAF_SCALE = 1 / (FOLD_COUNT * (FOLD_COUNT - 1))  # one member for each pair of folds, with its trees weighted by half
_FLOAT32_TOLERANCE = 1e-5  # topics and co-occurrence values reach only a few units
_SHARE_TOLERANCE = 1e-12  # the float64 error in a share
_MAX_RECOVERABLE_TOTAL = 10_000  # beyond this, four decimals are consistent with any total


def audit_model(model: Model, run: TrainingRun) -> None:
    """Raise DataError if any part of `model` is estimated from too few patients, or discloses a small count."""
    if parts := sorted({part for part, count in _count_patients_by_part(model, run) if count < MIN_PATIENTS}):
        raise DataError(
            f"The bundle is not exported. These are estimated from fewer than {MIN_PATIENTS} patients: "
            f"{'; '.join(parts)}."
        )
    leaks = [
        *find_recoverable_counts(model.schema, model.card),
        *_find_unrounded_counts(model),
        *_find_unrounded_code_vectors(model, run),
        *_find_unrounded_trees(model, run),
    ]
    if leaks:
        remainder = f"; and {len(leaks) - _MAX_LEAKS_SHOWN} more" if len(leaks) > _MAX_LEAKS_SHOWN else ""
        raise DataError(
            "The bundle is not exported, since small counts of patients could be recovered from it: "
            f"{'; '.join(leaks[:_MAX_LEAKS_SHOWN])}{remainder}. Train again with this release."
        )


def _count_patients_by_part(model: Model, run: TrainingRun) -> Iterator[tuple[str, float]]:
    dataset = run.dataset
    patients = pd.Series(dataset.patients)
    codes = model.settings.signals.codes
    yield "a tree leaf", run.leaf_patients
    yield from ((part, 0) for part in disclosure.find_unshareable_descriptions(codes, dataset))
    for name, encoding in model.schema.features.items():
        column = dataset.values[name].dropna() if name in dataset.values else pd.Series([], dtype="str")
        match encoding:
            case NumberEncoding(knots=parameters) | ImageEncoding(components=parameters) if parameters:
                yield f"the scale of '{name}'", patients[column.index].nunique() / len(parameters)
            case CategoryEncoding(shares=vocabulary) | TextEncoding(idf=vocabulary) if vocabulary:
                items = tokenize_texts(column) if isinstance(encoding, TextEncoding) else column
                counts = patients[items.index].groupby(items.to_numpy()).nunique()
                yield f"a word of '{name}'", counts.reindex(list(vocabulary), fill_value=0).min()
    if codes:
        indicators = dataset.history.reindex_columns(codes.vocabulary).tocsc()
        rows_by_group = np.split(indicators.indices, indicators.indptr[1:-1])
        yield "a code group", min(len(np.unique(dataset.patients[rows])) for rows in rows_by_group)


def _find_unrounded_counts(model: Model) -> Iterator[str]:
    card = model.card
    codes = model.settings.signals.codes
    counts = [card.nodes, card.patients, *((codes.nodes, *codes.counts) if codes else ())]
    for outcome in card.outcomes.values():
        counts += [outcome.nodes, *((outcome.held_out.nodes, outcome.held_out.events) if outcome.held_out else ())]
    if any(count % ROUNDING for count in counts):
        yield "it states an exact count"


def _find_unrounded_code_vectors(model: Model, run: TrainingRun) -> Iterator[str]:
    """Check profiles, topics and co-occurrence vectors. Exact values of the last two would count pairs of groups."""
    codes = model.settings.signals.codes
    if not codes:
        return
    steps = disclosure.compute_count_steps(run.dataset.encode_features(model.schema)[:, : model.schema.profile_width])
    count_columns = np.flatnonzero(steps)
    profile_steps = steps[count_columns] / codes.counts[:, None]
    if not _is_on_grid(codes.profiles[:, count_columns], profile_steps, _get_tolerance(VECTOR_DECIMALS)):
        yield "the profiles of code groups did not come from rounded counts"
    for part, vectors in (("profiles", codes.profiles), ("topics", codes.topics)):
        if not _is_on_grid(vectors, 10.0**-VECTOR_DECIMALS, _FLOAT32_TOLERANCE):
            yield f"the {part} of code groups have more than {VECTOR_DECIMALS} decimals"
    cooccurrence_steps = disclosure.compute_cooccurrence_steps(codes.counts)
    if not _is_on_grid(codes.cooccurrence, cooccurrence_steps, _get_tolerance(COOCCURRENCE_DECIMALS)):
        yield "the co-occurrence vectors of code groups are not rounded as their counts require"
    if codes.topics.shape[1] * MIN_GROUPS_PER_TOPIC > len(codes.groups):
        yield f"it has more than one topic for every {MIN_GROUPS_PER_TOPIC} code groups"


def _find_unrounded_trees(model: Model, run: TrainingRun) -> Iterator[str]:
    if model.settings.base.kind != "trees and ridge":
        return
    leaf_step = disclosure.LEAF_STEP * _LEAF_SCALE
    grids = {"nodes_values": ("thresholds", disclosure.THRESHOLD_STEP), "target_weights": ("leaves", leaf_step)}
    for index, outcome in enumerate(model.task.outcomes):
        network = onnx.load_from_string(run.members[get_network_member_name(index, "own")])
        for attribute in (attribute for node in network.graph.node for attribute in node.attribute):
            if attribute.name in grids:
                part, step = grids[attribute.name]
                if not _is_on_grid(np.array(attribute.floats), step, step / 100):
                    yield f"the {part} of the trees for '{outcome}' are exact"


def _get_tolerance(decimals: int) -> float:
    """Return how far a grid point can move when it is serialised with `decimals` decimals."""
    return 0.5 * 10.0**-decimals + _FLOAT32_TOLERANCE


def _is_on_grid(values: Floats, step: Floats | float, tolerance: float) -> bool:
    return bool((np.abs(values - round_to_grid(values, step)) <= tolerance).all())


@dataclass(frozen=True)
class _ShareSet:
    """Shares with a common total, each equal to (count + smoothing) / (total + smoothing)."""

    label: str
    values: Floats
    errors: Floats
    """The uncertainty that the serialised digits leave in each value."""
    smoothing: int = 0
    count_step: float = 1
    """The smallest difference between counts: 0.5 where ties count half."""

    @classmethod
    def from_values(cls, label: str, values: Sequence[float], count_step: float = 1) -> Self:
        return cls(label, np.array(values), np.full(len(values), _get_rounding_error(values)), count_step=count_step)

    def filter_totals(self, totals: Integers, count_step: float, errors: Floats) -> Integers:
        """Return the totals for which every count is a multiple of `count_step`."""
        for value, error in zip(self.values, errors + _SHARE_TOLERANCE, strict=True):
            counts = value * (totals + self.smoothing) - self.smoothing
            totals = totals[np.abs(counts - round_to_grid(counts, count_step)) <= error * (totals + self.smoothing)]
        return totals

    def describe_disclosure(self, node_count: int) -> str:
        candidates = np.arange(MIN_PATIENTS, min(node_count + ROUNDING, _MAX_RECOVERABLE_TOTAL))
        totals = self.filter_totals(candidates, self.count_step, self.errors)
        if not len(totals) or (totals % totals[0]).any():
            return f"{self.label} did not come from rounded counts"
        counts = round_to_grid(self.values * (totals[0] + self.smoothing) - self.smoothing, self.count_step)
        min_difference = np.diff(np.unique([0, *counts, totals[0]])).min()
        detail = f", with counts that differ by {min_difference:g}" if min_difference < MIN_PATIENTS else ""
        return f"{self.label} gave the exact total {totals[0]:,}{detail}"


def find_recoverable_counts(schema: FeatureSchema, card: Card) -> Iterator[str]:
    """Describe what can be recovered from each set of shares that rounded counts do not reproduce."""
    for shares in _collect_shares(schema, card):
        # Each count may have been rounded up, and so may add to the total.
        rounded_totals = np.arange(ROUNDING, card.nodes + ROUNDING * (len(shares.values) + 2), ROUNDING)
        if not len(shares.filter_totals(rounded_totals, ROUNDING, np.zeros_like(shares.errors))):
            yield shares.describe_disclosure(card.nodes)


def _collect_shares(schema: FeatureSchema, card: Card) -> Iterator[_ShareSet]:
    for name, encoding in schema.features.items():
        match encoding:
            case NumberEncoding(ranks=ranks) if ranks:
                yield _ShareSet.from_values(f"the ranks of '{name}'", ranks, count_step=0.5)
            case CategoryEncoding(shares=shares) if shares:
                yield _ShareSet.from_values(f"the shares of '{name}'", list(shares.values()))
            case TextEncoding(idf=idf) if idf:
                frequencies = np.exp(1 - np.array(list(idf.values())))
                errors = frequencies * np.expm1(_get_rounding_error(list(idf.values())))
                yield _ShareSet(f"the idf of '{name}'", frequencies, errors, smoothing=1)
        yield _ShareSet.from_values(f"the missing rate of '{name}'", [encoding.missing_rate])
    for name, rate in schema.outcome_rates.items():
        yield _ShareSet.from_values(f"the rate of '{name}'", [rate])
    if card.graph:
        yield _ShareSet.from_values("the share of isolated nodes", [card.graph.isolated])


def _get_rounding_error(values: Sequence[float]) -> float:
    """Return half of the last decimal place that any value uses.

    >>> _get_rounding_error([0.5, 0.25])
    0.005
    """
    return 0.5 * 10.0 ** min(int(Decimal(repr(value)).as_tuple().exponent) for value in values)
