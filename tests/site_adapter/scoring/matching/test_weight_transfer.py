"""Code matching, on synthetic data whose true pairs of codes are known."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from scipy.sparse import csr_array

import site_adapter
from bundle.code_group import CodeGroup, compute_idf, compute_tfidf
from bundle.errors import UsageError
from bundle_builder.model.disclosure import find_unshareable_descriptions, get_shareable_descriptions
from bundle_builder.model.signals import TrainedCodes
from site_adapter.config.site import CodeMatch
from site_adapter.features.descriptions import describe_group
from site_adapter.features.groups import GroupMatrix
from site_adapter.scoring.matching.review import Match, build_match_table, write_matches
from site_adapter.scoring.matching.weight_transfer import SiteCodes, transfer_weights
from site_adapter.storage.archive import load_archive, save_archive
from tests.hospitals import STAYS, CheckedExtract, edit_site, run_site_command

GROUP_COUNT = 120
NODE_COUNT = 3_000
world_rng = np.random.default_rng(0)
LOADINGS = world_rng.normal(size=(8, GROUP_COUNT)) * 0.45  # eight hidden conditions, of which the features show three
BASE_LOGITS = world_rng.uniform(-5, -2.5, GROUP_COUNT)
WEIGHTS = world_rng.normal(size=GROUP_COUNT) + 2 * LOADINGS[0] + 2 * LOADINGS[5]
DESCRIPTIONS = [
    " ".join("".join(world_rng.choice(list("bcdfglmnprst"), 7)) for _ in range(2)) for _ in range(GROUP_COUNT)
]
HOME_GROUPS = [CodeGroup("dx" if index < GROUP_COUNT // 2 else "drug", f"h{index}") for index in range(GROUP_COUNT)]
SITE_GROUPS = [CodeGroup("local", f"s{index}") for index in range(GROUP_COUNT)]


@cache
def simulate_nodes(seed):
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(NODE_COUNT, 8))
    indicator_matrix = csr_array(
        (rng.logistic(size=(NODE_COUNT, GROUP_COUNT)) < hidden @ LOADINGS + BASE_LOGITS).astype(np.float32)
    )
    return (
        indicator_matrix,
        (hidden[:, :3] + rng.normal(size=(NODE_COUNT, 3)) / 2).astype(np.float32),
        np.zeros((NODE_COUNT, 2)),
    )


@cache
def train_home_signal():
    indicator_matrix, features, code_load = simulate_nodes(1)
    codes = compute_tfidf(indicator_matrix, compute_idf(indicator_matrix.sum(axis=0), NODE_COUNT))
    descriptions = dict(zip(HOME_GROUPS, DESCRIPTIONS, strict=True))
    cohort = SimpleNamespace(
        codes=codes, features=features, load=code_load, groups=HOME_GROUPS, descriptions=descriptions
    )
    trained = TrainedCodes(WEIGHTS, float((codes @ WEIGHTS).mean()))
    return TrainedCodes.to_declaration({"y": trained}, cohort, SimpleNamespace(profile_width=3))


def run_transfer(names=SITE_GROUPS, texts=None, matches=(), signal=None, count=NODE_COUNT):
    indicator_matrix, features, code_load = simulate_nodes(2)
    descriptions = {group.label: text for group, text in zip(names, texts or (), strict=False)}
    site_codes = SiteCodes(
        GroupMatrix(names, indicator_matrix[:count]), descriptions, features[:count], code_load[:count]
    )
    return transfer_weights(
        signal or train_home_signal(), site_codes, [CodeMatch(**entry) for entry in matches], {"y": 1.0}
    )


def correlate_with_true_term(result, names=SITE_GROUPS):
    """Correlate the site's term with the term that the true pairs would give."""
    indicator_matrix = simulate_nodes(2)[0]
    truth = compute_tfidf(indicator_matrix, compute_idf(indicator_matrix.sum(axis=0), NODE_COUNT)) @ WEIGHTS
    return np.corrcoef(result.term.compute_values(GroupMatrix(names, indicator_matrix), "y"), truth)[0, 1]


def compute_match_accuracy(result):
    return np.mean([match.code.split(":s")[1] == match.home.split(":h")[1] for match in result.matches])


def get_match(result, code):
    (match,) = [match for match in result.matches if match.code == code]
    return match


def test_descriptions_find_the_true_pairs():
    result = run_transfer(texts=[f"{text.upper()[:-2]} 40" for text in DESCRIPTIONS])
    assert compute_match_accuracy(result) > 0.97 > compute_match_accuracy(run_transfer())
    assert correlate_with_true_term(result) > 0.95
    assert {match.basis for match in result.matches[:10]} == {"words and patients"}


def test_a_slightly_similar_description_is_not_reported_as_the_basis():
    texts = [f"{DESCRIPTIONS[0][:3]}xkz wqxj vhkw", *DESCRIPTIONS[1:]]
    result = run_transfer(texts=texts)
    match = get_match(result, "local:s0")
    assert (match.home, match.basis) == ("dx:h0", "patients")
    readings = build_match_table(result.matches).set_index("code").reading
    assert readings["local:s0"].startswith("nearest only") and not readings["local:s1"].startswith("nearest only")


def test_cooccurrence_finds_pairs_that_profiles_miss():
    first_format = [group.model_copy(update={"topics": [], "company": []}) for group in train_home_signal().groups]
    by_profile = run_transfer(signal=train_home_signal().model_copy(update={"groups": first_format}))
    assert correlate_with_true_term(run_transfer()) - 0.03 > correlate_with_true_term(by_profile) > 0.4


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_descriptions_barely_reduce_accuracy(seed):
    shuffled = np.random.default_rng(seed).permutation(DESCRIPTIONS).tolist()
    assert correlate_with_true_term(run_transfer(texts=shuffled)) > correlate_with_true_term(run_transfer()) - 0.02


def test_wrong_descriptions_in_one_system_do_not_affect_another():
    names = [CodeGroup("good" if index % 2 else "bad", f"s{index}") for index in range(GROUP_COUNT)]
    result = run_transfer(names, [DESCRIPTIONS[index if index % 2 else index - 2] for index in range(GROUP_COUNT)])
    good, bad = ([entry for entry in result.matches if entry.code.startswith(system)] for system in ("good", "bad"))
    assert compute_match_accuracy(replace(result, matches=good)) > 0.95
    assert np.mean([entry.description == entry.home_description for entry in bad]) < 0.2


def test_shared_diagnoses_and_local_drugs_both_contribute():
    names = HOME_GROUPS[: GROUP_COUNT // 2] + SITE_GROUPS[GROUP_COUNT // 2 :]
    both = run_transfer(names)
    shared_only = run_transfer(names, matches=[{"code": group.label, "home": "nothing"} for group in SITE_GROUPS])
    assert both.term.signal == "codes"
    assert (
        correlate_with_true_term(both, names)
        > max(correlate_with_true_term(shared_only, names), correlate_with_true_term(run_transfer())) + 0.03
    )
    assert {match.code for match in both.matches} == {group.label for group in SITE_GROUPS[GROUP_COUNT // 2 :]}


def test_a_system_with_different_meanings_is_matched_and_the_other_is_shared():
    half = GROUP_COUNT // 2
    result = run_transfer(HOME_GROUPS[:half] + HOME_GROUPS[half + 1 :] + [HOME_GROUPS[half]])
    assert result.shared.is_shared.tolist() == [True] * half + [False] * half
    assert "but not those of drug" in result.shared.reason


def test_site_yaml_fixes_forbids_and_disables_matches():
    matches = [
        {"code": "LOCAL: S1", "home": "dx:h7"},
        {"code": "local:s2", "never": ["dx:h2"]},
        {"code": "local:s3", "home": "nothing"},
    ]
    result = run_transfer(texts=DESCRIPTIONS, matches=matches)
    term = result.term
    assert (get_match(result, "local:s1").home, get_match(result, "local:s1").basis) == ("dx:h7", "site.yaml")
    assert term.strength * term.weights["y"][term.groups.index(SITE_GROUPS[1])] == pytest.approx(WEIGHTS[7], abs=1e-5)
    assert get_match(run_transfer(texts=DESCRIPTIONS), "local:s2").home == "dx:h2" != get_match(result, "local:s2").home
    assert SITE_GROUPS[3] not in term.groups
    assert get_match(result, "local:s3").odds_ratios == {"y": 1.0}


def test_a_shared_code_can_be_forbidden_to_match_itself():
    assert (
        get_match(run_transfer(HOME_GROUPS, matches=[{"code": "dx:h2", "never": ["dx:h2"]}]), "dx:h2").home != "dx:h2"
    )


def test_a_code_with_every_match_forbidden_has_zero_weight():
    result = run_transfer(matches=[{"code": "local:s2", "never": [group.label for group in HOME_GROUPS]}])
    assert (get_match(result, "local:s2").home, result.term.weights["y"][result.term.groups.index(SITE_GROUPS[2])]) == (
        "",
        0,
    )


def test_a_small_site_gets_only_explicit_matches():
    assert run_transfer(texts=DESCRIPTIONS, count=150).term is None
    common = int(BASE_LOGITS.argmax())
    result = run_transfer(matches=[{"code": SITE_GROUPS[common].label, "home": HOME_GROUPS[common].label}], count=150)
    assert [match.basis for match in result.matches] == ["site.yaml"]


def test_invalid_matches_are_reported():
    with pytest.raises(UsageError, match=r"no code group 'dx:hh7'\. Did you mean 'dx:h7'"):
        run_transfer(matches=[{"code": "local:s1", "home": "dx:hh7"}])
    with pytest.raises(UsageError, match="'local:s1' is given more than once"):
        run_transfer(matches=[{"code": "local:s1", "home": "dx:h7"}, {"code": "local:s1", "home": "nothing"}])
    for invalid in (
        {"code": "local:s1"},
        {"code": "s1", "home": "dx:h7"},
        {"code": "a:b", "home": "c:d", "never": ["e:f"]},
    ):
        with pytest.raises(ValidationError):
            CodeMatch(**invalid)


def test_odds_ratio_equals_the_effect_of_removing_the_code():
    result = run_transfer(texts=DESCRIPTIONS)
    match = result.matches[0]
    index = [group.label for group in SITE_GROUPS].index(match.code)
    indicator_matrix = simulate_nodes(2)[0].toarray()
    with_group = indicator_matrix[indicator_matrix[:, index] > 0]
    without_group = with_group * (np.arange(GROUP_COUNT) != index)
    terms = [
        result.term.compute_values(GroupMatrix(SITE_GROUPS, csr_array(matrix)), "y").mean()
        for matrix in (with_group, without_group)
    ]
    assert match.nodes == len(with_group)
    assert np.log(match.odds_ratios["y"]) == pytest.approx(result.term.strength * (terms[0] - terms[1]), abs=1e-6)


def test_match_file_escapes_formulas(tmp_path):
    write_matches([Match("local:a", "=1+1", 3, "dx:b", "Ödem", 0.5, "patients", {"y": 1.25})], tmp_path / "m.csv")
    (row,) = pd.read_csv(tmp_path / "m.csv").to_dict("records")
    assert (row["description"], row["home_description"], row["odds_ratio.y"]) == ("'=1+1", "Ödem", 1.25)


def test_an_icd_block_has_a_title():
    assert describe_group(CodeGroup("icd10", "A15-A19"), {}) == "Tuberculosis"


def test_only_descriptions_of_codes_with_eleven_patients_are_shareable(tmp_path):
    stays = STAYS + "".join(
        f"{index},p{min(index, 10)},2031-03-{index + 1:02} 08:00,2031-03-{index + 1:02} 09:00,70\n"
        for index in range(13)
    )
    rows = [f"{index},local,a,Common" for index in range(11)] + [f"{index},local,b,Rare" for index in range(1, 13)]
    codes = "stay_id,system,code,description\n" + "\n".join(rows)
    dataset = CheckedExtract(tmp_path, {"predict_at": "discharge"}, stays=stays, codes=codes).dataset
    assert dataset.descriptions == {"local:a": "Common", "local:b": "Rare"}
    assert get_shareable_descriptions(dataset) == {CodeGroup("local", "a"): "Common"}
    for name, description, violation_count in (("a", "Common", 0), ("a", "Other", 1), ("b", "Rare", 1)):
        group = (
            train_home_signal()
            .groups[0]
            .model_copy(update={"system": "local", "name": name, "description": description})
        )
        assert (
            len(
                list(find_unshareable_descriptions(train_home_signal().model_copy(update={"groups": [group]}), dataset))
            )
            == violation_count
        )


def test_fit_displays_stores_and_applies_matches(workspace, hospital, tmp_path):
    codes = hospital.codes
    drugs = codes.system == "drug"
    numbers = "x" + pd.Series(pd.factorize(codes.code)[0]).astype(str)
    local_codes = codes.assign(system=codes.system.mask(drugs, "orders"), code=codes.code.mask(drugs, numbers))
    local_codes.assign(description=codes.code.str.upper().where(drugs)).to_csv(workspace / "codes.csv", index=False)
    oxygen = f"orders:{numbers[codes.code == 'oxygen'].iloc[0]}"
    edit_site(workspace, matches=[{"code": oxygen, "home": "drug:insulin"}, {"code": "orders:typo", "home": "nothing"}])
    result = run_site_command("fit", workspace, "--matches", tmp_path / "matches.csv")
    assert oxygen in set(pd.read_csv(tmp_path / "matches.csv").code)
    assert "Matches that matter most" in result.stdout
    assert "no stay in this fit has the code 'orders:typo'" in " ".join(result.stderr.split())
    fit = site_adapter.fit(workspace)
    table = fit.match_table.query("code.str.startswith('orders')").set_index("description")
    assert fit.signals == ["graph", "codes"]
    assert table.home[["OXYGEN", "MEROPENEM", "LACTULOSE"]].tolist() == [
        "drug:insulin",
        "drug:meropenem",
        "drug:lactulose",
    ]
    save_archive(tmp_path / "fit.npz", fit)
    assert load_archive(tmp_path / "fit.npz", type(fit), "").matches == fit.matches


def test_a_rare_parent_description_is_not_shared_for_child_codes(tmp_path):
    stays = STAYS + "".join(f"{index},p{index},2031-03-01 08:00,2031-03-09 12:00,70\n" for index in range(12))
    codes = "stay_id,system,code,description\n0,local,lung,Mr Smith's cough\n"
    codes += "".join(f"{index},local,lung|asthma,Asthma\n" for index in range(12))
    site = {"tables": {"codes": {"hierarchy": "|"}}}
    dataset = CheckedExtract(tmp_path, {"predict_at": "discharge"}, site, stays=stays, codes=codes).dataset
    assert get_shareable_descriptions(dataset) == {CodeGroup("local", "lung|asthma"): "Asthma"}


def test_a_match_marks_a_description_taken_from_one_of_many_codes():
    names = [CodeGroup("icd10", "S72"), CodeGroup("icd10", "I10"), *SITE_GROUPS[2:]]
    described = {match.code: match.description for match in run_transfer(names).matches}
    assert described["icd10:S72"].startswith("Codes like: ")
    assert described["icd10:I10"] == "Essential (primary) hypertension"
