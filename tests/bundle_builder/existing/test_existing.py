"""Existing models, on synthetic patients. The libraries' own `predict_proba` is the oracle."""

import re

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import pytest
import yaml
from lightgbm import LGBMClassifier
from scipy.special import expit, logit
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from xgboost import XGBClassifier

import bundle_builder
import site_adapter
from bundle.archive import Members
from bundle.errors import DataError, TrustError, UsageError
from bundle.loading import parse_model
from bundle.schema import CategoryEncoding, FeatureSchema, NumberEncoding
from bundle.task import load_task
from bundle_builder.existing.loading import SuppliedModel
from bundle_builder.training.run_directory import load_run
from site_adapter.features.encoding import build_raw_value_matrix
from tests.hospitals import run_home_command, run_site_command, write_site

FEATURES = {
    "age": {"kind": "number", "range": [18, 110]},
    "sex": {"kind": "category", "values": ["male", "female"]},
    "marker": {"kind": "number"},
}
TASK = {"name": "imported", "predict_at": "admission", "outcomes": {"ill": {"kind": "column"}}, "features": FEATURES}
LOGIT = "-4 + 0.04 * coalesce(age, 60) + 0.5 * coalesce(sex == 'male', 0) + log(coalesce(marker, 1))"
NAMED_INPUTS = [
    ("age", FloatTensorType([None, 1])),
    ("sex", StringTensorType([None, 1])),
    ("marker", FloatTensorType([None, 1])),
]
SCHEMA = FeatureSchema(
    features={
        "age": NumberEncoding(missing_rate=0, knots=[30, 60, 90], ranks=[0.1, 0.5, 0.9]),
        "sex": CategoryEncoding(missing_rate=0, shares={"female": 0.6, "male": 0.4}),
        "marker": NumberEncoding(missing_rate=0, knots=[0.5, 1.25, 3], ranks=[0.1, 0.5, 0.9]),
    },
    codes_from="0h",
    outcome_rates={"ill": 0.3},
)


def simulate_stays(seed, count=500):
    """Simulate a latent cause of the outcome that only a code reveals, and an informatively missing marker."""
    rng = np.random.default_rng(seed)
    age, marker, hidden = (
        rng.integers(20, 95, count) * 1.0,
        rng.lognormal(size=count).round(2) + 0.01,
        rng.random(count) < 0.3,
    )
    sex = rng.choice(["male", "female"], count).astype(object)
    ill = rng.random(count) < expit(-4.5 + 0.04 * age + 0.5 * (sex == "male") + np.log(marker) + 3 * hidden)
    marker[rng.random(count) < 0.05 + 0.3 * ill] = np.nan
    sex[rng.random(count) < 0.1] = np.nan
    admitted = pd.date_range(f"202{seed}-01-01 08:10", periods=count, freq="7h")
    ids = [f"s{index}" for index in range(count)]
    times = {"admitted_at": admitted, "discharged_at": admitted + pd.Timedelta(days=2)}
    values = {"age": age, "sex": sex, "marker": marker, "ill": ill * 1, "hidden": hidden}
    return pd.DataFrame({"stay_id": ids, "patient_id": ids} | times | values)


HOME, SITE = simulate_stays(1), simulate_stays(2, 300)


def to_feature_frame(stays):
    return stays[list(FEATURES)].astype({"sex": object})


def to_feature_matrix(stays):
    return to_feature_frame(stays).assign(sex=stays.sex.map({"male": 0, "female": 1})).to_numpy(float)


def fit_pipeline(*category_steps, number_step=None):
    steps = make_column_transformer(
        (number_step or make_pipeline(SimpleImputer(), StandardScaler()), ["age", "marker"]),
        (make_pipeline(*category_steps, OneHotEncoder(handle_unknown="ignore")), ["sex"]),
    )
    return make_pipeline(steps, LogisticRegression()).fit(to_feature_frame(HOME), HOME.ill)


def fit_xgboost_with_onnx():
    model = XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1).fit(to_feature_matrix(HOME), HOME.ill)
    types = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, 3]))]
    return model, onnxmltools.convert_xgboost(model, initial_types=types)


def write_extract(directory, stays, codes=False):
    directory.mkdir(exist_ok=True)
    stays.drop(columns="hidden").to_csv(directory / "stays.csv", index=False)
    tables = {"stays": "stays.csv"}
    if codes:
        rows = stays[["patient_id", "stay_id"]].assign(
            system="icd10cm", time=stays.admitted_at - pd.Timedelta(minutes=37)
        )
        others = np.resize(["I10", "E11.9", "J44.9"], len(stays))
        pd.concat([rows.assign(code=others), rows[stays.hidden].assign(code="C34.90")]).to_csv(
            directory / "codes.csv", index=False
        )
        tables["codes"] = "codes.csv"
    write_site(directory, timezone="UTC", extract_end="2025-01-01", tables=tables, edges={"embedder": "static"})
    return directory / "site.yaml"


def run_train_command(directory, task, graph=None, home=True, codes=False):
    (directory / "task.yaml").write_text(yaml.safe_dump(task, sort_keys=False))
    arguments = [write_extract(directory / "home", HOME, codes)] if home else []
    if graph is not None:
        (directory / "m.onnx").write_bytes(graph if isinstance(graph, bytes) else graph.SerializeToString())
        arguments += ["--model", directory / "m.onnx"]
    result = run_home_command("train", directory / "task.yaml", *arguments, "--out", directory / "run")
    return result.exit_code, " ".join(result.output.split())


def score_at_site(directory, stays=SITE, codes=False):
    bundle_builder.keygen(directory / "lab", None)
    bundle_builder.export(directory / "run", directory / "lab.key", directory / "m.bundle")
    write_extract(directory / "site", stays, codes)
    site_adapter.init(directory / "site", directory / "m.bundle", directory / "lab.pub")
    site_adapter.fit(directory / "site")
    return site_adapter.score(directory / "site").set_index("stay_id").risk[stays.stay_id].to_numpy()


def load_supplied_model(tmp_path, model, task=TASK):
    """Load and validate `model` as `train` does, without an extract."""
    task = load_task(task)
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, tmp_path / "m.onnx")
        model = tmp_path / "m.onnx"
    (existing,) = (
        SuppliedModel.from_argument(model, task).bind_to_home(task, SCHEMA, build_raw_value_matrix(task, HOME)).values()
    )
    return existing


def test_site_reproduces_a_pipeline_with_categories_and_missing_values(tmp_path):
    model = fit_pipeline()
    status, card = run_train_command(
        tmp_path, TASK, convert_sklearn(model, initial_types=NAMED_INPUTS, doc_string="Jane Doe")
    )
    assert status == 0, card
    assert "cannot vouch for how it was trained" in card and "rests on 11 patients" in card
    assert score_at_site(tmp_path) == pytest.approx(model.predict_proba(to_feature_frame(SITE))[:, 1], abs=1e-5)
    members = load_run(tmp_path / "run").members
    assert b"Jane Doe" not in members["networks/0-own.onnx"]

    stay = SITE.dropna()[:1]
    logits = logit(model.predict_proba(to_feature_frame(pd.concat([stay, stay.assign(marker=np.nan)])))[:, 1])
    contributions = (
        site_adapter.explain(tmp_path / "site", stay.stay_id.item()).features.set_index("feature").contribution
    )
    assert contributions["marker"] == pytest.approx(logits[0] - logits[1], abs=1e-4)
    with pytest.raises(UsageError, match="contains an existing model"):
        bundle_builder.compare(tmp_path / "run")

    graph = onnx.load_from_string(members["networks/0-own.onnx"])
    next(
        attribute for node in graph.graph.node for attribute in node.attribute if attribute.name == "intercepts"
    ).floats[:] = [1, -1]
    with pytest.raises(TrustError, match="known answer is wrong"):
        parse_model(Members(members | {"networks/0-own.onnx": graph.SerializeToString()}))
    graph.graph.node[0].op_type = "Loop"
    with pytest.raises(TrustError, match="unlisted operator"):
        parse_model(Members(members | {"networks/0-own.onnx": graph.SerializeToString()}))


def test_site_reproduces_an_xgboost_model(tmp_path):
    model, graph = fit_xgboost_with_onnx()
    status, card = run_train_command(tmp_path, TASK, graph)
    assert status == 0 and "sex as 0 for male, 1 for female" in card, card
    older = SITE.assign(age=(SITE.age + 15).clip(upper=100))
    assert score_at_site(tmp_path, older) == pytest.approx(
        model.predict_proba(to_feature_matrix(older))[:, 1], abs=1e-5
    )
    older.drop(columns=["ill", "hidden"]).to_csv(tmp_path / "site" / "stays.csv", index=False)
    site_adapter.fit(tmp_path / "site")
    largest = site_adapter.evaluate(tmp_path / "site", out=tmp_path / "r.html").readiness.differences.iloc[0]
    assert largest["item"] == "age" and largest.effect > 0
    assert "nan%" not in (tmp_path / "r.html").read_text()


def test_an_estimator_is_adapted_by_the_codes(tmp_path):
    model = fit_pipeline(SimpleImputer(strategy="most_frequent"))
    task = TASK | {"training": {"adapt": True}}
    bundle_builder.train(task, write_extract(tmp_path / "home", HOME, codes=True), tmp_path / "run", model=model)
    unchanged = roc_auc_score(SITE.ill, model.predict_proba(to_feature_frame(SITE))[:, 1])
    assert roc_auc_score(SITE.ill, score_at_site(tmp_path, codes=True)) > unchanged + 0.05


@pytest.mark.parametrize("kind", ["imputed strings", "lightgbm", "xgboost", "histogram trees", "named columns"])
def test_conversion_reproduces_the_estimator(tmp_path, kind):
    def to_reordered_frame(stays):
        return pd.DataFrame(to_feature_matrix(stays), columns=list(FEATURES))[["marker", "age"]]

    to_inputs, model = {
        "imputed strings": (to_feature_frame, None),
        "lightgbm": (to_feature_matrix, LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1)),
        "xgboost": (to_reordered_frame, XGBClassifier(n_estimators=10, n_jobs=1)),
        "histogram trees": (to_feature_matrix, HistGradientBoostingClassifier(max_iter=20)),
        "named columns": (to_reordered_frame, make_pipeline(SimpleImputer(), LogisticRegression())),
    }[kind]
    model = (
        fit_pipeline(SimpleImputer(strategy="most_frequent")) if model is None else model.fit(to_inputs(HOME), HOME.ill)
    )
    risks = load_supplied_model(tmp_path, model).predict_risks(build_raw_value_matrix(load_task(TASK), SITE))
    assert risks == pytest.approx(model.predict_proba(to_inputs(SITE))[:, 1], abs=1e-5)


def test_a_forest_after_a_scaler_keeps_values_on_their_side_of_each_threshold(tmp_path):
    model = make_pipeline(fit_pipeline()[0], RandomForestClassifier(20, random_state=0)).fit(
        to_feature_frame(HOME), HOME.ill
    )
    risks = load_supplied_model(tmp_path, model).predict_risks(build_raw_value_matrix(load_task(TASK), SITE))
    assert risks == pytest.approx(model.predict_proba(to_feature_frame(SITE))[:, 1], abs=1e-5)


def test_a_split_on_missing_alone_is_kept_though_its_threshold_is_infinite(tmp_path):
    model = HistGradientBoostingClassifier(max_iter=3).fit(to_feature_matrix(HOME), HOME.marker.isna() * 1)
    graph = to_onnx(model, to_feature_matrix(HOME).astype(np.float32))
    assert any(np.isinf(attribute.floats).any() for node in graph.graph.node for attribute in node.attribute)
    assert load_supplied_model(tmp_path, graph).predict_risks(to_feature_matrix(SITE)) == pytest.approx(
        model.predict_proba(to_feature_matrix(SITE))[:, 1], abs=1e-5
    )


def test_model_that_rejects_missing_values_gets_imputation_values(tmp_path):
    model = LogisticRegression().fit(to_feature_matrix(HOME.dropna()), HOME.dropna().ill)
    graph = to_onnx(model, to_feature_matrix(HOME).astype(np.float32))
    filled = to_feature_matrix(SITE.fillna({"sex": "female", "marker": 1.25}))
    for source in (graph, model):
        assert load_supplied_model(tmp_path, source).predict_risks(to_feature_matrix(SITE)) == pytest.approx(
            model.predict_proba(filled)[:, 1], abs=1e-5
        )
    with pytest.raises(UsageError, match="cannot take a missing 'marker', and the task says that a site may lack it"):
        load_supplied_model(
            tmp_path, graph, TASK | {"features": FEATURES | {"marker": {"kind": "number", "required": False}}}
        )


def test_an_estimator_that_its_converter_gets_wrong_is_refused(tmp_path):
    forest = RandomForestClassifier(5, random_state=0).fit(to_feature_matrix(HOME), HOME.ill)
    forest.predict_proba = forest.estimators_[0].predict_proba  # the converter still averages all five trees
    with pytest.raises(UsageError, match="ONNX conversion gives different risks"):
        load_supplied_model(tmp_path, forest)
    with pytest.raises(UsageError, match="do not add up to 1"):
        load_supplied_model(tmp_path, fit_pipeline(number_step=SimpleImputer(add_indicator=True)))


def fit_and_export(model, labels=None):
    complete = HOME.dropna()[:60]
    return to_onnx(
        model.fit(to_feature_matrix(complete), complete.ill if labels is None else np.resize(labels, 60)),
        to_feature_matrix(complete).astype(np.float32),
    )


def export_with_operator(name):
    graph = fit_and_export(LogisticRegression())
    graph.graph.node.append(onnx.helper.make_node(name, ["X"], ["more"]))
    return graph


def export_with_named_inputs():
    return convert_sklearn(fit_pipeline(), initial_types=NAMED_INPUTS)


@pytest.mark.parametrize(
    ("build_model", "features", "message"),
    [
        (lambda: np.random.default_rng(0).bytes(2_000), {}, "not an ONNX model"),
        (
            lambda: export_with_named_inputs().SerializeToString().replace(b"coefficients", b"coeff\xffcients"),
            {},
            "not an ONNX model",
        ),
        (lambda: b"", {}, "not an ONNX model"),
        (lambda: export_with_operator("RandomUniformLike"), {}, "'RandomUniformLike', which a bundle may not contain"),
        (lambda: fit_and_export(SVC()), {}, "SVMClassifier, which stores training rows"),
        (lambda: fit_and_export(KNeighborsClassifier()), {}, "stores training rows"),
        (lambda: fit_and_export(LinearSVC()), {}, "not a probability"),
        (lambda: fit_and_export(LinearRegression(), [0, 50]), {}, "not a probability"),
        (lambda: fit_and_export(LogisticRegression(), [0, 1, 2]), {}, "Train it on two"),
        (lambda: fit_xgboost_with_onnx()[1], {"marker": None}, "3 columns, but the task has 2 features"),
        (export_with_named_inputs, {"marker": None}, "input 'marker' is not one feature"),
        (export_with_named_inputs, {"sex": {"kind": "number"}}, "takes 'sex' as a string"),
        (
            export_with_named_inputs,
            {"sex": {"kind": "category", "values": ["Male", "female"]}},
            "lack the values ['Male']",
        ),
    ],
)
def test_a_model_that_cannot_ship_gets_a_clear_error(tmp_path, build_model, features, message):
    features = {name: feature for name, feature in (FEATURES | features).items() if feature}
    status, output = run_train_command(tmp_path, TASK | {"features": features}, build_model())
    assert status == 2 and message in output, output
    assert not (tmp_path / "run").exists()


def build_equation_task(**equation):
    return TASK | {"equations": {"ill": {"tiers": [0.2, 0.4]} | equation}}


def compute_expected_risks(stays):
    return expit(-4 + 0.04 * stays.age + 0.5 * (stays.sex == "male") + np.log(stays.marker.fillna(1))).to_numpy()


def test_equation_without_home_data_reports_no_home_statistics(tmp_path):
    status, card = run_train_command(tmp_path, build_equation_task(logit=LOGIT, source="Invented"), home=False)
    assert status == 0 and "without any patient's data" in card and "Rate at home" not in card, card
    assert score_at_site(tmp_path) == pytest.approx(compute_expected_risks(SITE), abs=1e-9)
    site = tmp_path / "site"
    stay = SITE.dropna().iloc[0]
    contributions = site_adapter.explain(site, stay.stay_id, out=tmp_path / "explain.html").features.set_index(
        "feature"
    )
    assert contributions.contribution["age"] == pytest.approx(0.04 * (stay.age - 60))
    local = site_adapter.evaluate(site, out=tmp_path / "validation.html").comparisons.iloc[0]
    assert "ridge" in local.alternative and local.auroc > 0.6
    site_adapter.monitor(site, out=tmp_path / "monitor.html")
    assert run_site_command("check", site).exit_code == 0
    assert site_adapter.fit(site, use_outcomes=True).adjustments

    SITE.drop(columns=["ill", "hidden"]).to_csv(site / "stays.csv", index=False)
    site_adapter.fit(site)
    assert run_site_command("evaluate", site, "--out", tmp_path / "readiness.html").exit_code == 0
    for page in ("validation.html", "readiness.html"):
        text = (tmp_path / page).read_text()
        assert "no figures from home" in text
        assert not re.search(r"nan%|Home trained|as at home|% at home|too few events", text)

    members = load_run(tmp_path / "run").members
    changed = {name: members[name].replace(b"0.04 *", b"0.05 *") for name in ("task.json", "model.json")}
    with pytest.raises(TrustError, match="equations disagree"):
        parse_model(Members(members | {"model.json": changed["model.json"]}))
    with pytest.raises(TrustError, match="known answer is wrong"):
        parse_model(Members(members | changed))


def test_feature_ablation_recomputes_dependent_formulas(tmp_path):
    points = {"kind": "formula", "formula": "coalesce(age, 60) / 25 + log(coalesce(marker, 1))"}
    features = FEATURES | {"marker": {"kind": "number", "required": False}, "points": points}
    task = build_equation_task(logit="coalesce(points, 2) - 4") | {"features": features}
    model = bundle_builder.train(task, write_extract(tmp_path / "home", HOME), tmp_path / "run")
    by_age_alone = roc_auc_score(HOME.ill[400:], HOME.age[400:])
    assert model.card.outcomes["ill"].held_out.auroc_without == {"marker": pytest.approx(by_age_alone, abs=1e-3)}


def test_risk_equal_to_a_tier_threshold_is_in_that_tier(tmp_path):
    points = "coalesce(age >= 65, 0) + coalesce(sex == 'male', 0)"
    task = build_equation_task(risk="if(points == 0, 0.008, points == 1, 0.073, 0.174)", tiers=[0.073, 0.174])
    task["features"] = FEATURES | {"points": {"kind": "formula", "formula": points}}
    bundle_builder.train(task, None, tmp_path / "run")
    score_at_site(tmp_path)
    expected = np.array(["low", "medium", "high"])[(SITE.age >= 65) * 1 + (SITE.sex == "male")]
    assert site_adapter.score(tmp_path / "site").tier.tolist() == expected.tolist()


def test_equation_with_home_data_gets_tiers_and_metrics_from_it(tmp_path):
    model = bundle_builder.train(
        build_equation_task(logit=LOGIT, tiers=None), write_extract(tmp_path / "home", HOME), tmp_path / "run"
    )
    assert model.settings.tiers["ill"] == pytest.approx(np.quantile(compute_expected_risks(HOME), [0.7, 0.9]), abs=1e-3)
    assert model.card.outcomes["ill"].held_out.nodes == 100


@pytest.mark.parametrize("adapt", [False, True])
def test_few_unscorable_nodes_are_dropped_and_many_stop_training(tmp_path, adapt):
    task = build_equation_task(logit=LOGIT, tiers=None) | {"training": {"adapt": adapt}}

    def train_with_invalid_rows(count):
        stays = HOME.assign(marker=HOME.marker.mask(HOME.index < count, 0))  # the equation takes its log
        return bundle_builder.train(task, write_extract(tmp_path / f"home{count}", stays), tmp_path / "run")

    train_with_invalid_rows(3)
    assert list(load_run(tmp_path / "run").dataset.nodes.stay_id) == list(HOME.stay_id[3:])
    with pytest.raises(DataError, match="no risk from 0 to 1 for 100 of 500"):
        train_with_invalid_rows(100)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (build_equation_task(logit="age / 50"), "no risk where 'age' is missing"),
        (build_equation_task(risk="coalesce(age, 60) / 50"), "which is not a risk from 0 to 1, for age ="),
        (build_equation_task(logit="agee"), "Did you mean 'age'"),
        (build_equation_task(logit="1", risk="1"), "either 'risk' or 'logit'"),
        (build_equation_task(logit="1", tiers=None), "needs `tiers`"),
        (build_equation_task(logit="1") | {"training": {"adapt": True}}, "Give home's site.yaml"),
        (TASK | {"equations": {"other": {"logit": "1"}}}, "one for each outcome"),
        (TASK | {"training": {"adapt": True}}, "on top of an existing model"),
        (TASK, "Give home's site.yaml"),
    ],
)
def test_a_faulty_equation_gets_a_clear_error(tmp_path, task, message):
    status, output = run_train_command(tmp_path, task, home=False)
    assert status == 2 and message in output, output
