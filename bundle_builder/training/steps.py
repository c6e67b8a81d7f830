"""Implements `train`: validates the arguments, runs the pipeline on home's data, fits the model and saves the run."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bundle.archive import Members
from bundle.errors import DataError, UsageError
from bundle.features import Quantity
from bundle.files import StrPath
from bundle.limits import MIN_PATIENTS
from bundle.loading import Model
from bundle.model import risks_to_logits
from bundle.task import Task, TaskLike, load_task
from bundle_builder.existing.loading import SuppliedModel, load_equations
from bundle_builder.existing.model import ExistingModels
from bundle_builder.training import run_directory
from bundle_builder.training.devices import check_device
from bundle_builder.training.members import build_equation_members, build_existing_members, build_trained_members
from bundle_builder.training.schema_learning import learn_schema
from site_adapter.clinical.code_groups import hash_grouping
from site_adapter.config.layouts import is_age
from site_adapter.config.site import SiteLike, load_site
from site_adapter.extract.quantities import resolve_analyte
from site_adapter.features.cohort.images import ImageSettings
from site_adapter.features.cohort.sampling import sample_indices
from site_adapter.features.dataset import NodeDataset
from site_adapter.features.encoding import build_raw_value_matrix
from site_adapter.pipeline.options import PipelineOptions
from site_adapter.pipeline.run import run_pipeline
from site_adapter.progress import log
from site_adapter.scoring.unscorable import exclude_unscorable_nodes
from site_adapter.sources.opening import Frames
from site_adapter.stats.inference import count_minority_patients

_MAX_REPEATED_NODES = 300_000  # a stay's additional nodes add little information, but cost as much memory


def train(
    task: TaskLike,
    site: SiteLike | None,
    out: StrPath,
    tables: Frames | None = None,
    *,
    model: object = None,
    image_weights: StrPath | None = None,
    fine_tune: int = 0,
    device: str = "cpu",
    scheduler: str | None = None,
) -> Model:
    """Train a model on home's data, or package an existing one, and write the run that `export` signs.

    Args:
        task: The path of task.yaml, or its content.
        site: The path of home's site.yaml, or its content. It may be None for a task with `equations`.
        out: The run directory: a new one, or that of an earlier run. It contains patient data, so it stays at home.
        tables: DataFrames to use instead of files, by table name.
        model: An existing model to ship: the path of an ONNX file, or a fitted scikit-learn classifier.
        image_weights: For a task with images, a file of DenseNet-121 weights or an ONNX embedder.
        fine_tune: The number of epochs for which DenseNet-121 is fine-tuned on home's images.
        device: The PyTorch device for fine-tuning, such as "cuda".
        scheduler: The address of a Dask cluster on which to embed the images.

    Returns:
        The model. Its `card_text` reports its performance on home's latest stays.

    Example:
        >>> model = train("task.yaml", "home/site.yaml", "run")  # doctest: +SKIP
        >>> print(model.card_text)  # doctest: +SKIP
    """
    task = load_task(task)
    _check_model_arguments(task, has_site=site is not None, has_model=model is not None)
    _warn_about_missing_units(task)
    if fine_tune:
        check_device(device, "xray-home")
    if fine_tune < 0:
        raise UsageError(f"`fine_tune` is {fine_tune}; expected a number of epochs, 0 or more.")
    if (image_weights or fine_tune) and not task.image_features:
        raise UsageError("The task has no feature of kind image. Add one, or omit `image_weights` and `fine_tune`.")
    directory = Path(out)
    existing = load_equations(task) if task.equations else {}
    if site is None:
        members = Members(build_equation_members(task, existing))
        with run_directory.lock_run_directory(directory):
            verified = run_directory.verify_members(members)
            run_directory.save_run(directory, run_directory.EquationRun(members, hash_grouping()), verified)
        return verified
    site = load_site(site)
    reads_codes = task.training.adapt or bool(task.code_starts) or (model is None and not existing)
    supplied = None if model is None else SuppliedModel.from_argument(model, task)
    with run_directory.lock_run_directory(directory):
        options = PipelineOptions("required", reads_codes=reads_codes)
        dataset, report = run_pipeline(task, site, None, tables, directory, options)
        dataset = _subsample_repeated_nodes(task, dataset)
        image_members: Mapping[str, bytes] = {}
        if task.image_features:
            from bundle_builder.image_embedder.building import build_home_embedder, mask_labels

            weights = Path(image_weights) if image_weights else None
            embedder, tuning_patient_ids = build_home_embedder(task, site, dataset, weights, fine_tune, device)
            image_settings = ImageSettings(embedder, directory / "embeddings", scheduler)
            options = PipelineOptions("required", plan=report.plan, image_settings=image_settings)
            dataset, _ = run_pipeline(task, site, None, tables, directory, options)
            dataset = mask_labels(_subsample_repeated_nodes(task, dataset), tuning_patient_ids)
            image_members = embedder.members
        _check_class_sizes(dataset)
        if supplied:
            schema = learn_schema(task, dataset, site.edges)
            existing = supplied.bind_to_home(task, schema, build_raw_value_matrix(task, dataset.values))
        if existing:
            dataset = _drop_unscorable_nodes(task, dataset, existing)
        if existing and not task.training.adapt:
            model_members, min_leaf_patients = build_existing_members(task, existing, dataset, site.edges), np.inf
        else:
            model_members, min_leaf_patients = build_trained_members(task, dataset, site.edges, existing)
        members = Members({**model_members, **image_members})
        verified = run_directory.verify_members(members)
        origin = run_directory.ExtractOrigin(site, str(site.directory), list(tables or ()), report.plan)
        run = run_directory.TrainingRun(members, hash_grouping(), site.edges, dataset, min_leaf_patients, origin)
        run_directory.save_run(directory, run, verified)
    return verified


def _check_model_arguments(task: Task, *, has_site: bool, has_model: bool) -> None:
    is_existing = has_model or bool(task.equations)
    if has_model and task.equations:
        raise UsageError("The task has `equations`, and `model` is also given. Give only one of them.")
    if task.training.adapt and not is_existing:
        raise UsageError("`adapt: true` trains on top of an existing model. Give one with --model, or omit `adapt`.")
    if is_existing and (task.image_features or task.training.preset == "published"):
        raise UsageError("An existing model cannot be combined with an image feature or `preset: published`.")
    if not has_site and (not task.equations or task.training.adapt):
        raise UsageError("Give home's site.yaml. It is optional only for a task with `equations` and without `adapt`.")


def _warn_about_missing_units(task: Task) -> None:
    """Warn about each analyte with several common units, since a site's values are converted only to a named one."""
    features = (*task.column_features.values(), *task.measured_features.values())
    units_by_name = {
        name: analyte.common_units
        for name, feature in features
        if isinstance(feature, Quantity) and feature.is_level and not feature.unit and not is_age(name, feature)
        if (analyte := resolve_analyte(name, feature)) and len(analyte.common_units) > 1
    }
    fix = "Add its `unit`, or a site's values cannot be converted to yours."
    for name, units in units_by_name.items():
        log.warning("task.yaml gives no unit for '%s', which hospitals record in %s. %s", name, " or ".join(units), fix)


def _check_class_sizes(dataset: NodeDataset) -> None:
    for outcome, labels in dataset.labels.items():
        if count_minority_patients(labels.values, dataset.patients) < MIN_PATIENTS:
            raise DataError(
                f"Training needs {MIN_PATIENTS} patients with '{outcome}' and {MIN_PATIENTS} without. "
                f"{labels.known.sum():,} predictions have a known outcome. Check `extract_end` and the cohort."
            )


def _subsample_repeated_nodes(task: Task, dataset: NodeDataset) -> NodeDataset:
    """Cap a scheduled task's nodes by random sampling, which keeps the event rate and nearly every patient."""
    if not task.schedule:
        return dataset
    return dataset[sample_indices(_MAX_REPEATED_NODES, len(dataset), task.training.seed)]


def _drop_unscorable_nodes(task: Task, dataset: NodeDataset, models: ExistingModels) -> NodeDataset:
    """Drop the few nodes for which an existing model gives no risk, as a site does."""
    values = build_raw_value_matrix(task, dataset.values)
    logits = [risks_to_logits(model.predict_risks(values)) for model in models.values()]
    is_unscorable = np.asarray(np.isnan(np.stack(logits)).any(axis=0))
    dataset = exclude_unscorable_nodes(dataset, is_unscorable)
    if count := is_unscorable.sum():
        log.warning("The model gives no risk for %s of home's predictions, so they are set aside.", count)
        _check_class_sizes(dataset)
    return dataset
