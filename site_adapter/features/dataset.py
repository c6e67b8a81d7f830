"""The `NodeDataset`, which carries checked nodes to scoring, storage and evaluation as pandas frames."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import vstack

from bundle.arrays import Floats, Integers, Mask
from bundle.schema import FeatureSchema
from bundle.task import Task
from site_adapter.features.cohort.cutoff import ExtractSpan
from site_adapter.features.cohort.outcomes import NOT_AT_RISK, Labels
from site_adapter.features.encoding import encode_features
from site_adapter.features.groups import GroupMatrix
from site_adapter.text.ids import is_in_ids

_FRAME_FIELDS = ("nodes", "values", "subgroups", "comparators")
_IDENTITY_COLUMNS = ["node_id", "stay_id", "patient_id", "predicted_at", "status"]


@dataclass(frozen=True)
class NodeDataset:
    """Nodes with their features, code groups and labels. Indexing selects nodes, and keeps all candidates."""

    candidates: pd.DataFrame
    """Every prediction of every stay, with its status."""
    nodes: pd.DataFrame
    """The candidates that get a risk, in order of time. The fields that follow have a row for each.

    The further column `result_count` is the number of measurement results that the node could read.
    """
    values: pd.DataFrame
    """Feature values. That of an image feature is the image's path."""
    images: Floats
    """Embeddings, NaN for a node without an image. No columns if the task has no image feature."""
    windows: list[GroupMatrix]
    history: GroupMatrix
    not_at_risk: dict[str, Mask]
    labels: dict[str, Labels]
    subgroups: pd.DataFrame
    comparators: pd.DataFrame
    descriptions: dict[str, str]
    """The site's descriptions of its own code groups, by group label."""
    span: ExtractSpan | None = None
    """The span of the extract, if these nodes were just built from one."""

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Mask | Integers | slice) -> NodeDataset:
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        return replace(
            self,
            images=self.images[rows],
            windows=[window[rows] for window in self.windows],
            history=self.history[rows],
            not_at_risk={name: mask[rows] for name, mask in self.not_at_risk.items()},
            labels={name: labels[rows] for name, labels in self.labels.items()},
            **{name: getattr(self, name).iloc[rows].reset_index(drop=True) for name in _FRAME_FIELDS},
        )

    @property
    def candidate_statuses(self) -> pd.Series:
        """Each candidate's status, which is NOT_AT_RISK only if that holds for every outcome."""
        node_ids = self.nodes.node_id[np.all(list(self.not_at_risk.values()), axis=0)]
        return self.candidates.status.mask(is_in_ids(self.candidates.node_id, node_ids), NOT_AT_RISK)

    @property
    def statuses(self) -> dict[str, int]:
        """The number of candidates with each status."""
        return dict(self.candidate_statuses.value_counts().to_dict())

    @property
    def times(self) -> Integers:
        """The prediction times, in microseconds since the epoch."""
        return np.asarray(self.nodes.predicted_at.to_numpy("datetime64[us]").astype(np.int64))

    @property
    def patients(self) -> Integers:
        return np.asarray(self.nodes.patient)

    def encode_features(self, schema: FeatureSchema, absent: Collection[str] = ()) -> Floats:
        return encode_features(self.values, self.images, schema, absent)


def concatenate_datasets(parts: Sequence[NodeDataset]) -> NodeDataset:
    """Merge the nodes of several runs in order of time. The last part determines the columns and outcomes."""
    last = parts[-1]
    if len(parts) == 1:
        return last

    def concatenate_frames(name: str) -> pd.DataFrame:
        frame = pd.concat([getattr(part, name) for part in parts], ignore_index=True)
        return frame.reindex(columns=getattr(last, name).columns)

    def concatenate_groups(matrices: Sequence[GroupMatrix]) -> GroupMatrix:
        names = sorted({name for matrix in matrices for name in matrix.names})
        return GroupMatrix(names, vstack([matrix.reindex_columns(names) for matrix in matrices], format="csr"))

    def concatenate_labels(name: str) -> Labels:
        labels = [part.labels.get(name) or Labels.create_unknown(len(part), None) for part in parts]
        values = np.concatenate([part.values for part in labels])
        return Labels(values, np.concatenate([part.pending for part in labels]), labels[-1].unknown_reason)

    frames = {name: concatenate_frames(name) for name in _FRAME_FIELDS}
    nodes = frames["nodes"]
    nodes["patient"] = pd.factorize(nodes.patient_id)[0]
    dataset = replace(
        last,
        images=np.vstack([part.images for part in parts]),
        windows=[concatenate_groups(windows) for windows in zip(*(part.windows for part in parts), strict=True)],
        history=concatenate_groups([part.history for part in parts]),
        not_at_risk={
            name: np.concatenate([part.not_at_risk.get(name, np.zeros(len(part), bool)) for part in parts])
            for name in last.not_at_risk
        },
        labels={name: concatenate_labels(name) for name in last.labels},
        descriptions={label: description for part in parts for label, description in part.descriptions.items()},
        **frames,
    )
    return dataset[nodes.sort_values(["predicted_at", "node_id"]).index.to_numpy()]


def build_feature_table(task: Task, dataset: NodeDataset) -> pd.DataFrame:
    """Return a row for every candidate, for chart review. Only those that get a risk have features and outcomes."""
    outcomes = {
        f"outcome.{name}": pd.array(labels.values, "Int8")
        for name, labels in dataset.labels.items()
        if not labels.unknown_reason
    }
    features = dataset.values.reindex(columns=list(task.features))
    features.columns = [f"feature.{name}" if name in (*_IDENTITY_COLUMNS, *outcomes) else name for name in features]
    table = dataset.candidates[_IDENTITY_COLUMNS].assign(status=dataset.candidate_statuses)
    table["predicted_at"] = table.predicted_at.astype("datetime64[us]").dt.tz_localize("UTC")
    return table.join(features.assign(**outcomes).set_axis(dataset.nodes.node_id), on="node_id")
