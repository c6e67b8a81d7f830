"""Baseline models in scikit-learn, as a capable data scientist would build them.

Each model's size or penalty is chosen by cross-validation on the stays that it is trained on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, StandardScaler

from benchmarks.accuracy.study import OUTCOME, Hospital
from site_adapter.clinical.code_groups import get_code_groups

_FOLDS = 4
_TREE_SIZES = ((4, 50), (4, 150), (16, 100))  # leaves, and trees
_RIDGE_STRENGTHS = (0.03, 0.3, 1.0, 3.0)  # scikit-learn's C
_MIN_STAYS = 3  # that have a code, for it to get a weight
_MIN_SIMILARITY = 0.4  # the cosine below which two descriptions do not match
_QUANTILES = 100


Predictor = Callable[[Hospital], np.ndarray]


@dataclass(frozen=True)
class FusionMember:
    """One fitted model of a fusion."""

    predict_logits: Predictor
    out_of_fold_logits: np.ndarray
    """For each stay that the fusion is trained on, a logit from a model that did not see that patient."""


def fit_boosted_trees(hospital: Hospital, features: dict[str, dict]) -> FusionMember:
    candidates = [
        HistGradientBoostingClassifier(
            learning_rate=0.06,
            max_iter=trees,
            max_leaf_nodes=leaves,
            max_features=0.5,
            l2_regularization=5.0,
            early_stopping=False,
            random_state=0,
        )
        for leaves, trees in _TREE_SIZES
    ]
    return _fit_best_candidate(
        candidates, _build_feature_encoder(features, "passthrough"), hospital, attrgetter("stays")
    )


def fit_feature_ridge(hospital: Hospital, features: dict[str, dict]) -> FusionMember:
    ranks = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True),
        QuantileTransformer(n_quantiles=_QUANTILES, random_state=0),
        StandardScaler(),
    )
    return _fit_best_candidate(_build_ridges(), _build_feature_encoder(features, ranks), hospital, attrgetter("stays"))


def fit_code_ridge(hospital: Hospital) -> FusionMember:
    encoder = TfidfVectorizer(analyzer=list, binary=True, min_df=_MIN_STAYS)
    return _fit_best_candidate(_build_ridges(), encoder, hospital, _list_codes_by_stay)


def fit_late_fusion(members: list[FusionMember], hospital: Hospital) -> Predictor:
    """Fit a logistic regression on the logits of members that were trained on this hospital."""
    fusion = LogisticRegression().fit(
        np.column_stack([member.out_of_fold_logits for member in members]), hospital.stays[OUTCOME]
    )
    return lambda batch: fusion.decision_function(np.column_stack([member.predict_logits(batch) for member in members]))


def add_description_matching(fusion: Predictor, home: Hospital) -> Predictor:
    """Wrap home's model so that a site's codes are first translated."""
    return lambda batch: fusion(match_by_description(batch, home))


def match_by_description(site: Hospital, home: Hospital) -> Hospital:
    """Replace each site code by the home code with the most similar description, or drop it if none is similar."""
    home_codes = home.codes[["system", "code", "description"]].value_counts().index.to_frame(index=False)
    descriptions = site.codes.description.unique()
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)).fit([*home_codes.description, *descriptions])
    similarity = (vectorizer.transform(descriptions) @ vectorizer.transform(home_codes.description).T).toarray()
    nearest = home_codes.iloc[similarity.argmax(axis=1)].assign(description=descriptions)
    nearest = nearest[similarity.max(axis=1) >= _MIN_SIMILARITY]
    return replace(site, codes=site.codes[["stay_id", "description"]].merge(nearest))


def _build_ridges() -> list[BaseEstimator]:
    return [LogisticRegression(alpha=1 / strength, max_iter=500) for strength in _RIDGE_STRENGTHS]


def _build_feature_encoder(features: dict[str, dict], number_encoder: object) -> BaseEstimator:
    numbers = [name for name, feature in features.items() if feature["kind"] == "number"]
    categories = [name for name in features if name not in numbers]
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((number_encoder, numbers), (one_hot, categories))


def _fit_best_candidate(
    candidates: list[BaseEstimator],
    encoder: BaseEstimator,
    hospital: Hospital,
    get_inputs: Callable[[Hospital], object],
) -> FusionMember:
    inputs = encoder.fit_transform(get_inputs(hospital))
    labels = hospital.stays[OUTCOME]
    folds = list(GroupKFold(_FOLDS, shuffle=True, random_state=0).split(labels, groups=hospital.stays.patient_id))
    out_of_fold_logits = [
        cross_val_predict(candidate, inputs, labels, cv=folds, method="decision_function") for candidate in candidates
    ]
    best = int(np.argmin([log_loss(labels, expit(logits)) for logits in out_of_fold_logits]))
    model = candidates[best].fit(inputs, labels)
    return FusionMember(
        lambda batch: model.decision_function(encoder.transform(get_inputs(batch))), out_of_fold_logits[best]
    )


def _list_codes_by_stay(hospital: Hospital) -> list[list[str]]:
    """Return each stay's codes and their groups."""
    lists = {stay: [] for stay in hospital.stays.stay_id}
    for stay, system, code in zip(
        *(hospital.codes[name].tolist() for name in ("stay_id", "system", "code")), strict=True
    ):
        lists[stay] += _expand_code(system, code)
    return list(lists.values())


@cache
def _expand_code(system: str, code: str) -> list[str]:
    """Return the code and its groups, using Allograph's ICD hierarchy and its crosswalk from ICD-9 to ICD-10."""
    return [f"{system}:{code}", *get_code_groups(system, code.replace(".", "") if system.startswith("icd") else code)]
