"""Runs Allograph and its baselines on one study, in each situation that a site may be in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import allograph, baselines
from benchmarks.accuracy.study import OUTCOME, Study
from site_adapter.stats.inference import compare_aurocs, compute_auroc

ALLOGRAPH = "Allograph"
UNDESCRIBED = "Allograph, descriptions withheld"
TREES = "Boosted trees, no codes"
FUSION = "Late fusion"
AT_THE_SITE = "Trained at the site"
UPDATED = "Late fusion, updated at the site"


@dataclass(frozen=True)
class Situation:
    local_codes: bool
    use_outcomes: bool

    def __str__(self) -> str:
        codes = "Own codes" if self.local_codes else "Home's codes"
        return f"{codes}, {'past' if self.use_outcomes else 'no'} outcomes"


SITUATIONS = [Situation(local_codes, use_outcomes) for local_codes in (True, False) for use_outcomes in (False, True)]
Scores = dict[Situation, dict[str, np.ndarray]]
"""Each model's scores for the test stays."""


@dataclass(frozen=True)
class StudyResult:
    sizes: dict[str, int]
    models: pd.DataFrame
    """`situation`, `model`, its `auroc`, and Allograph's `lead` over it with that lead's standard `error`."""
    ablations: pd.DataFrame
    """`situation`, and the columns of the `comparisons` that `evaluate` gives."""


def measure_study(study: Study, directory: Path) -> StudyResult:
    scores = compute_baseline_scores(study)
    ablations = {}
    allograph.train_and_export(study, directory)
    for index, situation in enumerate(SITUATIONS):
        site = study.local_site if situation.local_codes else study.site
        workspace = directory / f"site-{index}"
        scores[situation][ALLOGRAPH] = allograph.score_site(study, site, workspace, use_outcomes=situation.use_outcomes)
        if situation.use_outcomes:
            continue
        ablations[str(situation)] = allograph.evaluate_ablations(site, workspace)
        if situation.local_codes and "description" in site.codes:
            undescribed = site.drop_descriptions()
            scores[situation][UNDESCRIBED] = allograph.score_site(
                study, undescribed, directory / "bare", use_outcomes=False
            )
    test_stays = study.select_test_stays(study.site).stays
    sizes = {
        "Home's stays": len(study.home.stays),
        "Home's events": study.home.stays[OUTCOME].sum(),
        "Site's stays": len(study.site.stays),
        "Judged stays": len(test_stays),
        "Judged events": test_stays[OUTCOME].sum(),
    }
    return StudyResult(
        sizes, _compare_scores(scores, test_stays), pd.concat(ablations, names=["situation"]).reset_index()
    )


def compute_baseline_scores(study: Study) -> Scores:
    """Return the baselines' scores. A site with past outcomes also has the baselines of a site without them."""
    home = study.home
    trees = baselines.fit_boosted_trees(home, study.features)
    on_features = [trees, baselines.fit_feature_ridge(home, study.features)]
    with_home_codes = baselines.fit_late_fusion([*on_features, baselines.fit_code_ridge(home)], home)
    if "description" in study.local_codes:
        with_own_codes = baselines.add_description_matching(with_home_codes, home)
    else:
        with_own_codes = baselines.fit_late_fusion(on_features, home)

    past = study.select_labelled_stays(study.site)
    on_site_features = [
        baselines.fit_boosted_trees(past, study.features),
        baselines.fit_feature_ridge(past, study.features),
    ]
    scores = {}
    for local_codes, site, from_home in (
        (True, study.local_site, with_own_codes),
        (False, study.site, with_home_codes),
    ):
        past = study.select_labelled_stays(site)
        test_stays = study.select_test_stays(site)
        site_members = [*on_site_features, baselines.fit_code_ridge(past)]
        shipped = {TREES: trees.predict_logits(test_stays), FUSION: from_home(test_stays)}
        scores[Situation(local_codes, use_outcomes=False)] = shipped
        scores[Situation(local_codes, use_outcomes=True)] = shipped | {
            AT_THE_SITE: baselines.fit_late_fusion(site_members, past)(test_stays),
            UPDATED: baselines.fit_late_fusion(
                [*site_members, baselines.FusionMember(from_home, from_home(past))], past
            )(test_stays),
        }
    return scores


def _compare_scores(scores: Scores, test_stays: pd.DataFrame) -> pd.DataFrame:
    labels = test_stays[OUTCOME].to_numpy(float)
    patients, _ = pd.factorize(test_stays.patient_id)
    rows = []
    for situation, by_model in scores.items():
        for model, values in by_model.items():
            if not np.isfinite(values).all():
                raise ValueError(f"{model} left some of the test stays without a score ({situation}).")
            lead = compare_aurocs(labels, by_model[ALLOGRAPH], values, patients)
            rows.append(
                (str(situation), model, compute_auroc(labels, values, patients).value, lead.value, lead.standard_error)
            )
    return pd.DataFrame(rows, columns=["situation", "model", "auroc", "lead", "error"])
