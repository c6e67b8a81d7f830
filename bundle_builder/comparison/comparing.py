"""Implements `compare` and its studies: baselines, signal ablations, edge sources, limited codes and subgroups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bundle.errors import DataError, UsageError, require_extra
from bundle.files import StrPath, write_atomically
from bundle.limits import MIN_PATIENTS
from bundle_builder.comparison import DEFAULT_MODELS, LANGUAGE_MODEL, MODALITIES, STUDY_MODELS
from bundle_builder.comparison.home_extract import HomeExtract, build_node_texts
from bundle_builder.comparison.models import MODELS
from bundle_builder.comparison.report import Comparison, render_comparison
from bundle_builder.comparison.trial import (
    BaselineInputs,
    BaselineSettings,
    Row,
    Trial,
    TrialFit,
    classify_difference,
    compute_permutation_importance,
    encode_for_comparison,
    evaluate_fit,
    mark_undertrained,
)
from bundle_builder.model import splits
from bundle_builder.model.disclosure import select_shareable_groups
from bundle_builder.training.devices import check_device
from bundle_builder.training.fitting import HomeData, assign_periods
from bundle_builder.training.run_directory import EquationRun, load_run, verify_members
from site_adapter.clinical.code_systems import FAMILIES
from site_adapter.config.site import SiteLike, load_site
from site_adapter.features.groups import GroupMatrix
from site_adapter.scoring.signals import format_signals
from site_adapter.sources.opening import Frames
from site_adapter.stats.inference import count_minority_patients
from site_adapter.storage.destinations import check_destination
from site_adapter.storage.lock import lock_directory

_MAX_EFFORT = 10  # a larger value is probably a percentage, and would run for days
_MAX_SUBGROUPS = 12
_DEMOGRAPHICS = ("age", "sex", "gender", "race", "ethnicity")
_MODALITY_BY_SOURCE = {
    "stays": "columns of stays",
    "measurements": "measurements",
    "codes": "codes: diagnoses",
    "images": "image",
}


def compare(
    run: StrPath,
    out: StrPath | None = None,
    *,
    models: Sequence[str] | None = None,
    edges: Sequence[str] = (),
    first_codes: Sequence[int] | str = (),
    by: Sequence[str] = (),
    site: SiteLike | None = None,
    tables: Frames | None = None,
    effort: float = 1.0,
    language_model: StrPath = LANGUAGE_MODEL,
    device: str = "cpu",
) -> Comparison:
    """Train baselines on a run's first period, and compare them with the run's model on its test period.

    A list may also be a string, such as "lasso,trees". `edges`, `first_codes` and `by` read home's extract again.

    Args:
        run: The directory that `train` wrote.
        out: The .html report to write, if any.
        models: The names of the baselines, as docs/comparison.md lists them.
        edges: Other sources of edges to evaluate, such as "diagnoses".
        first_codes: Values of k, for each of which a stay's first k codes are compared with all its codes.
        by: Columns of stays, or "diagnosis". A specialised model is trained on each of their subgroups.
        site: Home's site.yaml, if it has moved since training.
        tables: The DataFrames that were passed to `train`, if any.
        effort: The multiplier of the baselines' training length. Below 1, they are reported but not tested.
        language_model: For "distilbert": a name on huggingface.co, or a directory.
        device: The PyTorch device for "mlp" and "distilbert", such as "cuda".

    Returns:
        A DataFrame for each study.

    Example:
        >>> compare("run", "comparison.html", models=["lasso", "trees"]).models  # doctest: +SKIP
    """
    check_destination(out, ".html")
    edge_sources = _parse_list(edges)
    subgroup_columns = _parse_list(by)
    if invalid := [text for text in _parse_list(first_codes) if not text.isdecimal() or not int(text)]:
        raise UsageError(f"--first-codes has '{invalid[0]}'; expected whole numbers of 1 or more, such as 1,2,5.")
    code_limits = list(map(int, _parse_list(first_codes)))
    default_models = STUDY_MODELS if code_limits or subgroup_columns else DEFAULT_MODELS
    models = _parse_list(default_models if models is None else models)
    if invalid := [name for name in models if name not in (*MODELS, MODALITIES)]:
        raise UsageError(f"--models: there is no model '{invalid[0]}'. Choose from: {', '.join(MODELS)}, {MODALITIES}.")
    study_models = [name for name in models if name != MODALITIES] or ["shipped"]
    require_extra("study", *(module for name in study_models for module in MODELS[name].required_modules))
    if not 0 < effort <= _MAX_EFFORT:
        raise UsageError(f"--effort is {effort:g}; it must be above 0 and at most {_MAX_EFFORT}.")
    check_device(device, "study")
    directory = Path(run)
    saved_run = load_run(directory)
    model = verify_members(saved_run.members)
    if model.is_existing or isinstance(saved_run, EquationRun):
        raise UsageError(
            f"{directory} contains an existing model, which cannot be retrained for a comparison. Train without it, "
            "and list its risks as a column of stays under `comparators:`."
        )
    task = model.task
    site = saved_run.origin.site.with_directory(Path(saved_run.origin.folder)) if site is None else load_site(site)
    extract = HomeExtract(saved_run, task, site, tables or {}, directory)
    runner = StudyRunner(extract)
    with lock_directory(directory):
        # Steps that can fail on the user's input come before the long training.
        subgroups = extract.read_subgroups(subgroup_columns)
        needs_texts = any(MODELS[name].input_kind == "texts" for name in study_models)
        texts = build_node_texts(extract.read_codes(task.first_codes), model.schema.codes_from) if needs_texts else []
        periods = assign_periods(task, saved_run.dataset)
        home = encode_for_comparison(task, saved_run.dataset, saved_run.edges, periods)
        inputs = replace(BaselineInputs.from_home(home), texts=texts)
        settings = BaselineSettings(effort, str(language_model), device, task.training.seed)
        trials = [Trial(home, inputs, outcome, periods, settings) for outcome in task.outcomes]
        if not (trials := list(filter(runner.check_sample_size, trials))):
            raise DataError(f"There are too few patients to compare models. {' '.join(runner.notes)}")
        if code_limits:
            runner.compare_code_limits(trials, study_models, code_limits)
        for source in edge_sources:
            runner.compare_edge_source(trials, source)
        for trial in trials:
            runner.compare_models(trial, models, with_edges=bool(edge_sources))
            for column in subgroups:
                runner.compare_subgroups(trial, subgroups[column], study_models)
    result = Comparison(task.name, runner.notes, **{name: pd.DataFrame(rows) for name, rows in runner.tables.items()})
    if out:
        write_atomically(Path(out), render_comparison(result))
    return result


def _parse_list(value: Sequence[object]) -> list[str]:
    """Return the distinct items of a sequence or a comma-separated string.

    >>> _parse_list("lasso, trees,lasso,")
    ['lasso', 'trees']
    """
    items = value.split(",") if isinstance(value, str) else map(str, value)
    return list(dict.fromkeys(item.strip() for item in items if item.strip()))


@dataclass
class StudyRunner:
    """Accumulates the rows of each result table. A general model that several studies need is trained once."""

    extract: HomeExtract
    tables: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)
    general_fits: dict[tuple[str, str], TrialFit] = field(default_factory=dict)

    def check_sample_size(self, trial: Trial, subgroup_suffix: str = "") -> bool:
        """Return whether the training and test periods have enough patients, and add a note if not."""
        periods = map(trial.get_labelled_rows, (splits.TRAIN, splits.TEST))
        min_count = min(count_minority_patients(trial.labels[rows], trial.patients[rows]) for rows in periods)
        if min_count < MIN_PATIENTS:
            self.notes.append(
                f"'{trial.outcome}'{subgroup_suffix} is left out: the training and test periods each need "
                f"{MIN_PATIENTS} patients with it and {MIN_PATIENTS} without."
            )
        return min_count >= MIN_PATIENTS

    def compare_models(self, trial: Trial, names: Sequence[str], *, with_edges: bool) -> None:
        """Compare the shipped model with its own ablations, the models `names`, and the task's comparators."""
        shipped = self._fit_general_model(trial, "shipped")
        shipped_row = evaluate_fit(trial, shipped, None) | {"weakened": False}
        self._add_row("models", trial, shipped_row, model=MODELS["shipped"].title)
        self._add_signal_rows(trial, shipped)
        if with_edges and trial.home.recipe.embedder:
            self._add_edge_row(trial, "as shipped", shipped)

        def add_baseline(title: str, fit: TrialFit, is_undertrained: bool) -> None:
            row = mark_undertrained(evaluate_fit(trial, fit, shipped.logits), is_undertrained)
            self._add_row("models", trial, row, model=title)

        for name in names:
            if name not in ("shipped", MODALITIES):
                model = MODELS[name]
                add_baseline(model.title, self._fit_general_model(trial, name), model.is_undertrained(trial))
        if MODALITIES in names:
            for title, fit in _fit_modalities(trial).items():
                add_baseline(title, fit, MODELS["trees"].is_undertrained(trial))
        for name, scores in trial.home.dataset.comparators.items():
            logits = trial.calibrate_scores(scores.to_numpy(float)[:, None])
            add_baseline(f"Existing score: {name}", TrialFit(logits, 0), False)

    def compare_edge_source(self, trials: Sequence[Trial], source: str) -> None:
        """Retrain the shipped design with edges from one source, or from several joined by +."""
        if (home := self._rebuild_edges(trials[0], source)) is None:
            self.notes.append(f"Edges from '{source}' are left out: home has no such codes or column.")
            return
        for trial in trials:
            self._add_edge_row(trial, source, MODELS["shipped"].fit(replace(trial, home=home), f"edges from {source}"))

    def compare_code_limits(self, trials: Sequence[Trial], names: Sequence[str], limits: Sequence[int]) -> None:
        """Compare each stay's first k codes with all its codes, for each k in `limits`.

        As in the published study, baselines read only the codes and the Charlson index. Graph models read the whole
        task, with `first_codes` set to k.
        """
        home = trials[0].home
        periods = trials[0].periods
        is_training = periods == splits.TRAIN
        input_kinds = {MODELS[name].input_kind for name in names}
        start = home.schema.codes_from
        all_codes = self.extract.read_codes(None)
        fewest_codes = self.extract.read_codes(min(limits))
        if fewest_codes.select_period(start, None).nnz == all_codes.select_period(start, None).nnz:
            raise UsageError(
                f"No stay has a code with a `position` above {min(limits)} by its prediction time, so there is "
                "nothing to limit. Map `position` for the codes in site.yaml, and train again."
            )
        charlson = np.nan_to_num(all_codes.compute_charlson(all_codes.starts[0]))
        unlimited_fits: dict[tuple[str, str], TrialFit] = {}
        for limit in (None, *sorted(set(limits))):
            codes = self.extract.read_codes(limit) if limit else all_codes
            label = str(limit or "all")
            history = codes.build_history(start)
            groups = select_shareable_groups(history[is_training], home.cohort.patients[is_training])
            group_matrix = GroupMatrix(groups, history.reindex_columns(groups))
            inputs = BaselineInputs(charlson[:, None], ["charlson"], group_matrix)
            if "texts" in input_kinds:
                pairs = zip(charlson, build_node_texts(codes, start), strict=True)
                inputs = replace(inputs, texts=[f"Charlson index {index:.0f}; {text}" for index, text in pairs])
            if "graph" in input_kinds:
                limited = self.extract.read_dataset(first_codes=limit)
                dataset = replace(home.dataset, windows=limited.windows, history=limited.history)
                home = encode_for_comparison(home.task, dataset, self.extract.run.edges, periods)
            codes_per_node = codes.select_period(start, None).nnz / len(periods)
            for trial in trials:
                for name in names:
                    model = MODELS[name]
                    model_inputs = BaselineInputs.from_home(home) if model.input_kind == "graph" else inputs
                    fit = model.fit(replace(trial, home=home, inputs=model_inputs), f"first codes: {label}")
                    reference = unlimited_fits.setdefault((trial.outcome, name), fit)
                    row = evaluate_fit(trial, fit, reference.logits if limit else None)
                    row = mark_undertrained(row | {"verdict": classify_difference(row)}, model.is_undertrained(trial))
                    keys = {"model": model.title, "first_codes": label, "codes_per_node": codes_per_node}
                    self._add_row("limited_codes", trial, row, **keys)

    def compare_subgroups(self, trial: Trial, column: pd.Series, names: Sequence[str]) -> None:
        """Compare each general model with one trained on a subgroup alone, for the most frequent values of `column`."""
        values = column.value_counts().index
        if values.empty:
            self.notes.append(f"No stay is in a subgroup by '{column.name}'.")
        if len(values) > _MAX_SUBGROUPS:
            self.notes.append(
                f"'{column.name}' has {len(values):,} values. Only the {_MAX_SUBGROUPS} commonest are tried."
            )
        for value in values[:_MAX_SUBGROUPS]:
            subgroup = trial.restrict_labels((column == value).to_numpy())
            label = f"{column.name}: {value}"
            if self.check_sample_size(subgroup, f" in {label}"):
                for name in names:
                    self._compare_specialized_model(trial, subgroup, label, name)

    def _compare_specialized_model(self, trial: Trial, subgroup: Trial, label: str, name: str) -> None:
        model = MODELS[name]
        if model.input_kind == "texts":  # it is tested on a sample, which both fits must draw from the subgroup
            mask = (trial.periods != splits.TEST) | (subgroup.periods == splits.TEST)
            general = model.fit(trial.restrict_labels(mask), label)
        else:
            general = self._fit_general_model(trial, name)
        specialized = model.fit(subgroup, label)
        test_rows = subgroup.get_labelled_rows(splits.TEST)
        test_rows = test_rows[~np.isnan(general.logits[test_rows] + specialized.logits[test_rows])]
        for test_set, rows in (("whole", test_rows), ("balanced", subgroup.balance_rows(test_rows))):
            row = evaluate_fit(subgroup, general, specialized.logits, rows)
            for key, value in evaluate_fit(subgroup, specialized, None, rows).items():
                if key.startswith(("auroc", "auprc", "trained_on")):
                    row[f"specialised_{key}"] = value
            row = mark_undertrained(row | {"verdict": classify_difference(row)}, model.is_undertrained(trial))
            self._add_row("subgroups", trial, row, subgroup=label, model=model.title, test_set=test_set)
        self._add_importance_rows(subgroup, specialized, model.title, label)

    def _fit_general_model(self, trial: Trial, name: str) -> TrialFit:
        if (key := (trial.outcome, name)) not in self.general_fits:
            self.general_fits[key] = MODELS[name].fit(trial)
            self._add_importance_rows(trial, self.general_fits[key], MODELS[name].title, "")
        return self.general_fits[key]

    def _rebuild_edges(self, trial: Trial, source: str) -> HomeData | None:
        """Return home's data with edges from `source`, or None if home has no such source."""
        task = trial.home.task
        dataset = trial.home.dataset
        columns = [column for name, (column, _) in task.column_features.items() if name in dataset.values]
        code_variables = trial.inputs.group_variables
        aliases = {family: [family] if f"codes: {family}" in code_variables else [] for family in FAMILIES}
        aliases["demographics"] = [name for name in _DEMOGRAPHICS if name in (*columns, *dataset.subgroups)]
        if not (sources := [name for part in source.split("+") for name in aliases.get(part, [part])]):
            return None
        try:
            dataset = replace(dataset, windows=self.extract.read_dataset(sources).windows)
        except DataError as error:
            raise UsageError(f"--edges: '{source}' cannot define edges. {error}") from error
        home = encode_for_comparison(task, dataset, self.extract.run.edges, trial.periods)
        return home if home.recipe.embedder else None

    def _add_row(self, table: str, trial: Trial, row: Row, **keys: object) -> None:
        self.tables[table].append({"outcome": trial.outcome} | keys | row)

    def _add_importance_rows(self, trial: Trial, fit: TrialFit, model_title: str, subgroup: str) -> None:
        losses = compute_permutation_importance(trial, fit.predictor) if fit.predictor else {}
        for variable, loss in losses.items():
            row = {"variable": variable, "auroc_lost": loss}
            self._add_row("importance", trial, row, model=model_title, subgroup=subgroup)

    def _add_signal_rows(self, trial: Trial, shipped: TrialFit) -> None:
        """Add the gain from each signal, over the node's features alone and over the other signal."""
        if shipped.head_logits is None:
            return
        by_signals = shipped.head_logits.by_signals
        for signals, logits in by_signals.items():
            for added in sorted(signals) or [""]:
                reference = by_signals[signals - {added}] if added else None
                row = evaluate_fit(trial, replace(shipped, logits=logits), reference)
                self._add_row("signals", trial, row, signals=format_signals(signals), added=added)

    def _add_edge_row(self, trial: Trial, source: str, fit: TrialFit) -> None:
        """Add the graph's gain over features alone, without the codes signal, which would mask it."""
        shipped = self._fit_general_model(trial, "shipped")
        if fit.head_logits is not None and shipped.head_logits is not None:
            with_graph = replace(fit, logits=fit.head_logits.select_signals(["graph"]))
            row = evaluate_fit(trial, with_graph, shipped.head_logits.select_signals([]))
            self._add_row("edges", trial, row, edges=source)


def _fit_modalities(trial: Trial) -> dict[str, TrialFit]:
    """Fit boosted trees on each modality alone, and their late fusion by logistic regression. Return them by title."""
    variables_by_modality: dict[str, set[str]] = defaultdict(set)
    for name in trial.inputs.column_variables:
        feature = trial.home.task.features[name]
        variables_by_modality["text" if feature.encoding == "text" else _MODALITY_BY_SOURCE[feature.source]].add(name)
    for name in trial.inputs.group_variables:
        variables_by_modality[name].add(name)
    fits = {
        f"Only {modality}": MODELS["trees"].fit(replace(trial, inputs=trial.inputs.select_variables(names)), modality)
        for modality, names in variables_by_modality.items()
    }
    if len(fits) > 1:
        logits = trial.calibrate_scores(np.column_stack([fit.logits for fit in fits.values()]))
        fits["Late fusion"] = TrialFit(logits, max(fit.training_count for fit in fits.values()))
    return fits
