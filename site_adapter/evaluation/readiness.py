"""Assesses a site without outcomes: how its risks differ from home's, and which features and codes explain that.

Each feature or code group in turn is mapped onto home's distribution, changing as few rows as possible.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit

from bundle.arrays import Floats, Integers
from bundle.compact_repr import CompactRepr
from bundle.loading import Bundle
from bundle.model import HOME_TIER_SHARES
from bundle.schema import CategoryEncoding, ImageEncoding, NumberEncoding
from site_adapter.checks.distributions import summarize_features
from site_adapter.evaluation.code_labels import format_full_label
from site_adapter.evaluation.validation_tables import compute_required_sizes
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix, encode_features
from site_adapter.features.groups import GroupMatrix
from site_adapter.progress import track_progress
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.risks import TIERS, Predictions, ScoredBlock, compute_rate_weights, score_nodes
from site_adapter.scoring.signals import NodeInputs, select_logits

_MAX_SAMPLE_SIZE = 5_000  # nodes rescored per item; the mean of a difference converges well before this
_MAX_CODE_GROUPS = 20  # each costs a forward pass, so only those with the largest expected effect are tested


@dataclass(frozen=True, repr=False)
class Readiness(CompactRepr):
    """The results of `evaluate` that require no outcomes. Each table has a column `outcome`."""

    risks: pd.DataFrame
    """The `mean_risk` and the share of each tier, by `where`: `home`, `as shipped` and `as scored`.

    `as scored` includes the site's expected rate, outcome adjustment and tiers, if it has any.
    """
    differences: pd.DataFrame
    """For each feature or code group (`item`), the mean risk minus that under home's distribution (`effect`)."""
    needed: pd.DataFrame
    """For each `aim` of a validation, the required numbers of `predictions` and `events`."""
    not_compared: list[str]
    """The features that the site lacks, or for which the bundle has no distribution."""
    codes_compared: bool
    size_warning: str | None

    @property
    def has_home(self) -> bool:
        return bool((self.risks["where"] == "home").any())


type _Counterfactual = tuple[tuple[str, ...], NodeInputs]
"""The leading cells of a row of `Readiness.differences`, and inputs in which that item has home's distribution."""


def assess_readiness(bundle: Bundle, fit: Fit, dataset: NodeDataset, predictions: Predictions) -> Readiness:
    risk_rows = []
    size_rows = []
    for outcome in bundle.task.outcomes:
        weights = compute_rate_weights(bundle, dataset, outcome, predictions.logits)
        shipped_risks = expit(select_logits(predictions.heads[outcome], fit.signals))
        scored_risks = expit(predictions.logits[outcome])
        if bundle.card.has_home:
            # An existing model may have declared tiers or tied risks, so its tier shares at home are unknown.
            shares = [np.nan] * len(TIERS) if bundle.is_existing else HOME_TIER_SHARES
            risk_rows.append((outcome, "home", bundle.schema.outcome_rates[outcome], *shares))
        risk_rows += [
            (outcome, "as shipped", *_summarize_risks(shipped_risks, bundle.settings.tiers[outcome], weights)),
            (outcome, "as scored", *_summarize_risks(scored_risks, fit.tiers[outcome], weights)),
        ]
        prevalence = _compute_weighted_mean(scored_risks, weights)
        held_out = bundle.card.outcomes[outcome].held_out
        home_auroc = held_out.with_all_signals.auroc if held_out else None
        sizes = compute_required_sizes(prevalence, scored_risks[weights > 0], home_auroc)
        size_rows += [(outcome, aim, size, np.ceil(size * prevalence)) for aim, size in sizes.items()]
    differences = _attribute_risk_difference(bundle, fit, dataset)
    return Readiness(
        risks=pd.DataFrame(risk_rows, columns=["outcome", "where", "mean_risk", *TIERS]),
        differences=differences,
        needed=pd.DataFrame(size_rows, columns=["outcome", "aim", "predictions", "events"]),
        not_compared=[name for name in bundle.task.features if name not in set(differences.item)],
        codes_compared="codes" in fit.signals,
        size_warning=fit.size_warning,
    )


def _compute_weighted_mean(values: Floats, weights: Floats) -> float:
    return float(np.average(values, weights=weights)) if weights.any() else np.nan


def _summarize_risks(risks: Floats, thresholds: tuple[float, float], weights: Floats) -> list[float]:
    """Return the mean risk, then the share of each tier."""
    indicators = np.eye(len(TIERS))[:, np.searchsorted(thresholds, risks, "right")]
    return [_compute_weighted_mean(values, weights) for values in (risks, *indicators)]


def _attribute_risk_difference(bundle: Bundle, fit: Fit, dataset: NodeDataset) -> pd.DataFrame:
    """Rescore a sample under each counterfactual. Neighbours and code load are site-specific, so they stay fixed."""
    sample_rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:_MAX_SAMPLE_SIZE])
    scored = score_nodes(bundle, fit, dataset[sample_rows])
    weights = {name: compute_rate_weights(bundle, scored.dataset, name, scored.logits) for name in scored.logits}
    actual_risks = {outcome: expit(select_logits(heads, fit.signals)) for outcome, heads in scored.heads.items()}
    rows = []
    for cells, inputs in chain(
        _generate_feature_counterfactuals(bundle, fit, scored, dataset),
        _generate_code_counterfactuals(bundle, fit, scored, dataset),
    ):
        for outcome in bundle.task.outcomes:
            heads, _ = fit.run_model(bundle, outcome, inputs, scored.edges)
            differences = actual_risks[outcome] - expit(select_logits(heads, fit.signals))
            rows.append((outcome, *cells, _compute_weighted_mean(differences, weights[outcome])))
    table = pd.DataFrame(rows, columns=["outcome", "kind", "item", "description", "here", "home", "effect"])
    table = table.astype({"effect": float})
    return table.sort_values("effect", key=abs, ascending=False, ignore_index=True, kind="stable")


def _generate_feature_counterfactuals(
    bundle: Bundle, fit: Fit, scored: ScoredBlock, dataset: NodeDataset
) -> Iterator[_Counterfactual]:
    schema = bundle.schema
    sample = scored.dataset
    summaries = summarize_features(bundle.task, dataset.values, schema).set_index("feature")
    for name, encoding in track_progress(list(schema.features.items()), "Comparing each feature with home's"):
        if name in fit.absent or name not in sample.values:
            continue
        features = scored.inputs.features.copy()
        raw_values = scored.inputs.values
        columns = schema.columns[name]
        match encoding:
            case ImageEncoding():
                features[:, columns] -= features[:, columns].mean(axis=0)  # each column has mean zero at home
            case NumberEncoding(knots=distribution) | CategoryEncoding(shares=distribution) if distribution:
                mapped = match_distribution(sample.values[name], encoding)
                features[:, columns] = encode_features(mapped.to_frame(name), sample.images, schema)[:, columns]
                if bundle.is_existing:
                    raw_values = build_raw_value_matrix(bundle.task, sample.values.assign(**{name: mapped}), fit.absent)
            case _:
                continue
        row = summaries.loc[name]
        site_summary = _format_distribution(row.typical, row.missing)
        home_summary = _format_distribution(row.home_typical, row.home_missing)
        cells = ("feature", name, name, site_summary, home_summary)
        yield cells, replace(scored.inputs, features=features, values=raw_values)


def _format_distribution(typical: str, missing_rate: float) -> str:
    missing = f"{missing_rate:.0%} missing" if round(missing_rate, 2) or not typical else ""
    return ", ".join(filter(None, [typical, missing]))


def _generate_code_counterfactuals(
    bundle: Bundle, fit: Fit, scored: ScoredBlock, dataset: NodeDataset
) -> Iterator[_Counterfactual]:
    """Yield nothing unless the site uses home's codes, since a local code has no prevalence at home."""
    codes = bundle.settings.signals.codes
    if codes is None or fit.code_term is None or "codes" not in fit.signals:
        return
    vocabulary = codes.vocabulary
    site_prevalence = dataset.history.reindex_columns(vocabulary).sum(axis=0) / len(dataset)
    home_prevalence = np.minimum(codes.counts / codes.nodes, 1)
    priorities = np.abs(site_prevalence - home_prevalence) * np.abs(list(codes.weights.values())).max(axis=0)
    history = scored.inputs.history
    used_groups = set(fit.code_term.groups)
    indices = [index for index in np.argsort(-priorities, kind="stable") if vocabulary[index] in used_groups]
    for index in indices[:_MAX_CODE_GROUPS]:
        group = vocabulary[index]
        shares = (f"{prevalence[index]:.1%} of stays" for prevalence in (site_prevalence, home_prevalence))
        cells = ("code", str(group), format_full_label(group, dataset.descriptions), *shares)
        indicators = history.reindex_columns([group]).toarray()[:, 0].astype(int)
        indicators = _reassign_classes(indicators, np.array([1 - home_prevalence[index], home_prevalence[index]]))
        columns = [column for column, name in enumerate(history.names) if name != group]
        unchanged = GroupMatrix([history.names[column] for column in columns], history.indicator_matrix[:, columns])
        changed = GroupMatrix([group], csr_array(indicators[:, None].astype(np.float32)))
        yield cells, replace(scored.inputs, history=GroupMatrix.stack_columns([unchanged, changed]))


def match_distribution(values: pd.Series, encoding: NumberEncoding | CategoryEncoding) -> pd.Series:
    """Replace each number by home's value at the same rank, and match home's category shares and missing rate.

    >>> encoding = NumberEncoding(missing_rate=0, knots=[10, 20, 30], ranks=[0.125, 0.5, 0.875])
    >>> match_distribution(pd.Series([3.0, 1.0, 2.0, 2.0]), encoding).tolist()
    [30.0, 10.0, 20.0, 20.0]
    """
    missing_rate = encoding.missing_rate
    if isinstance(encoding, CategoryEncoding):
        levels = pd.Index([*encoding.shares, None], dtype="str")
        shares = np.array(list(encoding.shares.values())) * (1 - missing_rate)
        classes = pd.Index(list(encoding.shares), dtype="str").get_indexer(values) % len(levels)
        return pd.Series(levels[_reassign_classes(classes, np.append(shares, max(1 - shares.sum(), 0)))], values.index)
    is_missing = _reassign_classes(values.isna().to_numpy(int), np.array([1 - missing_rate, missing_rate])) == 1
    ranks = (values.rank() - 0.5) / max(values.count(), 1)
    ranks = ranks.fillna(pd.Series(np.random.default_rng(0).random(len(values)), values.index))
    return pd.Series(np.interp(ranks, encoding.ranks, encoding.knots), values.index).mask(is_missing)


def _reassign_classes(classes: Integers, shares: Floats) -> Integers:
    """Move random rows from the classes that exceed their share to those that fall short of it.

    >>> np.bincount(_reassign_classes(np.array([0, 0, 0, 1]), np.array([0.25, 0.5, 0.25]))).tolist()
    [1, 2, 1]
    """
    rng = np.random.default_rng(0)
    target_counts = np.diff(np.rint(np.cumsum(shares) / shares.sum() * len(classes)).astype(int), prepend=0)
    surplus = np.bincount(classes, minlength=len(shares)) - target_counts
    rows = [rng.permutation(np.flatnonzero(classes == index))[: max(count, 0)] for index, count in enumerate(surplus)]
    reassigned = classes.copy()
    reassigned[np.concatenate(rows)] = rng.permutation(np.repeat(np.arange(len(shares)), np.maximum(-surplus, 0)))
    return reassigned
