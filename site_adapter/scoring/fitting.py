"""Fits a site's parameters, and selects its signals with a reason for each. The bundle's weights never change."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
from scipy.special import expit

from bundle.arrays import Floats, Integers
from bundle.card import GraphShape
from bundle.forward import HeadLogits
from bundle.loading import Bundle
from bundle.model import CODE_TERM
from site_adapter.clinical.code_groups import find_grouping
from site_adapter.concurrency import limit_library_threads
from site_adapter.config.plan import Plan
from site_adapter.config.site import Site
from site_adapter.features.cohort.sampling import sample_indices
from site_adapter.features.dataset import NodeDataset
from site_adapter.graph.neighbours import POOL_SIZE
from site_adapter.graph.recipe import GraphRecipe, fit_recipe
from site_adapter.progress import log
from site_adapter.scoring.adjustment import OutcomeUse, fit_adjustment
from site_adapter.scoring.completeness import compute_feed_masks
from site_adapter.scoring.fit import Fit
from site_adapter.scoring.matching.review import warn_about_unused_matches
from site_adapter.scoring.matching.weight_transfer import SiteCodes, transfer_weights
from site_adapter.scoring.risks import compute_rate_weights, iter_scored_blocks
from site_adapter.scoring.signals import NodeInputs, SignalChoice, select_logits
from site_adapter.scoring.unscorable import select_scorable_nodes
from site_adapter.stats.logistic import compute_rate_shift

TIME_RESOLUTION = timedelta(microseconds=1)
_MAX_SUMMARY_NODES = 2_000  # the latest; enough to summarize the graph and the feeds
_MAX_MATCHING_NODES = 200_000  # bounds memory; a code too rare for this sample has almost no effect on risk
_ADJUSTMENT_BLOCK_SIZE = 50_000  # nodes; bounds memory


def fit_site(bundle: Bundle, site: Site, plan: Plan, dataset: NodeDataset, until: datetime, use: OutcomeUse) -> Fit:
    """Fit on `dataset`, which must contain only nodes before `until`."""
    empty = [name for name in bundle.task.features if name not in dataset.values or dataset.values[name].isna().all()]
    absent = [name for name in empty if not bundle.task.features[name].required]
    dataset = select_scorable_nodes(bundle, dataset, absent)
    fit = _fit_without_labels(bundle, site, plan, dataset, until, absent)
    rates = {name: rate for name, rate in site.expected_rates.items() if name in bundle.task.outcomes}
    if use == "none":
        choice = SignalChoice("outcomes", False, "the fit was made without --use-outcomes")
        fit = replace(fit, choices=[*fit.choices, choice])
        if not site.capacity and not rates:
            return fit

    def build_inputs(rows: Integers | slice) -> NodeInputs:
        subset = dataset[rows]
        return fit.build_inputs(bundle, subset, fit.recipe.embed(subset))

    block_heads = [block.heads for block in iter_scored_blocks(bundle, fit, dataset)]
    label_free_logits: dict[str, Floats] = {}
    for name in bundle.task.outcomes:
        heads = HeadLogits.concatenate([block[name] for block in block_heads])
        is_at_risk = ~dataset.not_at_risk[name]
        if (rate := rates.get(name)) is not None:
            weights = compute_rate_weights(bundle, dataset, name, label_free_logits)
            shift = compute_rate_shift(select_logits(heads, fit.signals), weights, rate)
            reason = f"intercept {shift:+.2f}, to meet the expected rate of {rate:.2%}"
            choice = SignalChoice("rate", True, reason, name)
            fit = replace(fit, rate_shifts=fit.rate_shifts | {name: shift}, choices=[*fit.choices, choice])
        logits = label_free_logits[name] = fit.compute_label_free_logits(name, heads)
        if use != "none":
            log.info("Learning from past outcomes")
            with limit_library_threads(len(dataset)):
                adjustment, choices = fit_adjustment(fit.signals, heads, build_inputs, dataset, name, use)
            adjustments = fit.adjustments | ({name: adjustment} if adjustment else {})
            fit = replace(fit, adjustments=adjustments, choices=fit.choices + choices)
        if site.capacity and is_at_risk.any():
            if adjustment := fit.adjustments.get(name):  # the tiers apply to the nodes after the fit
                starts = range(0, len(dataset), _ADJUSTMENT_BLOCK_SIZE)
                blocks = [slice(start, start + _ADJUSTMENT_BLOCK_SIZE) for start in starts]
                logits = np.concatenate([adjustment.compute_logits(build_inputs(rows), heads[rows]) for rows in blocks])
            upper_shares = np.array([site.capacity.high + site.capacity.medium, site.capacity.high]) / 100
            medium, high = np.quantile(expit(logits)[is_at_risk], 1 - upper_shares).tolist()
            fit = replace(fit, tiers=fit.tiers | {name: (medium, high)})
    return fit


def _fit_without_labels(
    bundle: Bundle, site: Site, plan: Plan, dataset: NodeDataset, until: datetime, absent: list[str]
) -> Fit:
    settings = bundle.settings
    one_per_patient = bundle.task.one_neighbour_per_patient
    recipe = fit_recipe(dataset, site.edges, settings.neighbours, settings.threshold, one_per_patient=one_per_patient)
    latest = dataset[-_MAX_SUMMARY_NODES:]
    latest_with_pool = dataset[-_MAX_SUMMARY_NODES - POOL_SIZE :]
    pool_count = len(latest_with_pool) - len(latest)
    graph = recipe.build(latest_with_pool, pool_count)
    feed_masks = compute_feed_masks(bundle.task, latest, graph.vectors[pool_count:])
    degrees = np.diff(graph.edges.indptr)[pool_count:]
    shape = None
    if recipe.embedder:
        isolated_share = round((degrees == 0).mean(), 3)
        shape = GraphShape(embedder=recipe.embedder.kind, mean_degree=round(degrees.mean(), 1), isolated=isolated_share)
    fit = Fit(
        bundle_id=bundle.id,
        mapping=site.digest,
        until=until,
        nodes=len(dataset),
        absent=absent,
        **vars(recipe),
        shape=shape,
        home_shape=bundle.card.graph,
        feeds={feed: float(mask.mean()) for feed, mask in feed_masks.items()},
        feeds_from=latest.nodes.predicted_at.min().to_pydatetime(),
        plan=plan,
        code_term=None,
        signals=[],
        adjustments={},
        choices=[],
        tiers=settings.tiers,
    )
    # The sample spans the whole period, so that a retired code is still matched.
    return _select_signals(bundle, site, fit, dataset[sample_indices(_MAX_MATCHING_NODES, len(dataset))])


def _select_signals(bundle: Bundle, site: Site, fit: Fit, dataset: NodeDataset) -> Fit:
    """Return `fit` with the signals that the site uses without labels, their reasons, and the code term."""
    choices = [_select_graph_signal(bundle, fit.recipe)]
    home = bundle.settings.signals.codes
    if home is None:
        choices.append(SignalChoice("codes", False, "the model has no weights for codes"))
    elif find_grouping(bundle.manifest.code_grouping) is None:
        choices.append(SignalChoice("codes", False, "home's release groups codes differently from this one"))
    else:
        log.info("Matching the site's codes to home's")
        features = dataset.encode_features(bundle.schema, fit.absent)[:, : bundle.schema.profile_width]
        code_load = fit.recipe.compute_code_load(dataset.history)
        codes = SiteCodes(dataset.history, dataset.descriptions, features, code_load)
        slopes = {
            outcome: max(heads, key=lambda head: len(head.signals)).weights.get(CODE_TERM, 0.0)
            for outcome, heads in bundle.settings.heads.items()
        }
        transfer = transfer_weights(home, codes, site.matches, slopes)
        warn_about_unused_matches(site.matches, dataset.history)
        choices += transfer.choices
        fit = replace(fit, code_term=transfer.term, matches=transfer.matches)
    # Any other signal needs nothing from the site, so it is always used.
    decided = {choice.signal for choice in choices}
    remaining = [signal for signal in bundle.settings.signals.present if signal not in decided]
    choices += [SignalChoice(signal, True, "the model includes it") for signal in remaining]
    return replace(fit, choices=choices, signals=[choice.signal for choice in choices if choice.used])


def _select_graph_signal(bundle: Bundle, recipe: GraphRecipe) -> SignalChoice:
    if bundle.settings.signals.graph is None:
        is_unadapted = bundle.is_existing and not bundle.task.training.adapt
        reason = "the model is shipped as it is" if is_unadapted else "home trained without codes"
        return SignalChoice("graph", False, reason)
    if recipe.embedder is None:
        return SignalChoice("graph", False, "no two predictions share a code")
    group_count = len(recipe.embedder.vocabulary)
    return SignalChoice("graph", True, f"{group_count:,} of the site's code groups occur in more than one prediction")
