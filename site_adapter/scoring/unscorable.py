"""Finds and excludes the nodes for which an existing model gives no risk, such as an equation at log(0).

Such a node is set aside for every outcome and is never a neighbour, so it has no effect on the other nodes' risks.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bundle.arrays import Mask
from bundle.errors import DataError
from bundle.loading import Model
from bundle.model import ExistingModel, risks_to_logits
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix
from site_adapter.text.ids import is_in_ids

NO_RISK = "set aside: the model gives no risk for these values"
# Exceeding both limits stops a run: it indicates a systematic fault that may affect the other risks too.
_MAX_UNSCORABLE_STAYS = 10
_MAX_UNSCORABLE_SHARE = 0.1


def find_unscorable_nodes(model: Model, dataset: NodeDataset, absent: Collection[str]) -> Mask:
    """Return the mask of unscorable nodes. Raise DataError if they exceed the limits."""
    is_unscorable = np.zeros(len(dataset), bool)
    if isinstance(base := model.settings.base, ExistingModel):
        values = build_raw_value_matrix(model.task, dataset.values, absent)
        for network in model.networks.values():
            is_unscorable |= np.isnan(risks_to_logits(base.predict_risks(network.stages, values)))
    if is_unscorable.any():
        _check_limits(dataset, is_unscorable)
    return is_unscorable


def select_scorable_nodes(model: Model, dataset: NodeDataset, absent: Collection[str]) -> NodeDataset:
    return exclude_unscorable_nodes(dataset, find_unscorable_nodes(model, dataset, absent))


def exclude_unscorable_nodes(dataset: NodeDataset, is_unscorable: Mask) -> NodeDataset:
    """Drop the masked nodes and set their status. Raise DataError if they exceed the limits, or are all the nodes."""
    if not is_unscorable.any():
        return dataset
    _check_limits(dataset, is_unscorable, needs_scorable_node=True)
    candidates = dataset.candidates
    status = candidates.status.mask(is_in_ids(candidates.node_id, dataset.nodes.node_id[is_unscorable]), NO_RISK)
    return replace(dataset[~is_unscorable], candidates=candidates.assign(status=status))


def _check_limits(dataset: NodeDataset, is_unscorable: Mask, *, needs_scorable_node: bool = False) -> None:
    stays = dataset.nodes.stay_id
    limit = max(_MAX_UNSCORABLE_STAYS, _MAX_UNSCORABLE_SHARE * stays.nunique())
    if stays[is_unscorable].nunique() > limit or (needs_scorable_node and is_unscorable.all()):
        raise DataError(
            f"The model gives no risk from 0 to 1 for {is_unscorable.sum():,} of {len(is_unscorable):,} predictions. "
            "Inspect `site-adapter table` for values outside the model's domain, such as a divisor of 0. "
            "Set those values aside in site.yaml, or ask home to give the feature a `range`."
        )
