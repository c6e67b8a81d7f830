"""The only way to load a bundle: verify it, migrate and parse those same bytes, then run the known answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from hashlib import sha256
from pathlib import Path
from typing import ClassVar

from bundle import archive
from bundle.archive import FORMAT, MANIFEST, Manifest, Members, get_network_member_name
from bundle.card import Card, render_card
from bundle.compact_repr import CompactRepr
from bundle.errors import TrustError, UnknownContentError
from bundle.files import StrPath, read_at_most
from bundle.forward import TOLERANCE, KnownAnswers, RiskNetwork, Stages
from bundle.image import ImageEmbedder, parse_embedder
from bundle.limits import LIMITS
from bundle.migrations import migrate_members
from bundle.model import DeclaredBase, Equations, ExistingModel, ModelSettings, get_categories_by_feature
from bundle.network import OPERATORS, Network
from bundle.release import format_upgrade_message, is_newer_release
from bundle.schema import FeatureSchema
from bundle.strict import parse_document, parse_json
from bundle.task import Task


@dataclass(frozen=True, repr=False)
class Model(CompactRepr):
    """A trained model, with its task, schema and card."""

    _repr_fields: ClassVar[tuple[str, ...]] = ("card_text", "task", "schema", "card")

    task: Task
    schema: FeatureSchema
    settings: ModelSettings
    card: Card
    networks: dict[str, RiskNetwork]
    image_embedder: ImageEmbedder | None

    @property
    def reads_codes(self) -> bool:
        signals = self.settings.signals
        return bool(signals.graph or signals.codes or self.task.code_starts)

    @property
    def is_existing(self) -> bool:
        """Whether the base model was trained elsewhere, and so reads raw feature values."""
        return isinstance(self.settings.base, ExistingModel)

    @property
    def card_text(self) -> str:
        """The model card, as Markdown."""
        images = self.image_embedder.description if self.image_embedder else None
        return render_card(self.task, self.schema, self.card, self.settings.base, images)


@dataclass(frozen=True, repr=False)
class Bundle(Model):
    """A model whose signature and known answers have been verified, as `load_bundle` returns it.

    Example:
        model = load_bundle("model.bundle", "home.pub")
        print(model.id, model.signed_by, list(model.task.features))
    """

    _repr_fields = ("id", "signed_by", *Model._repr_fields, "manifest")

    id: str
    manifest: Manifest
    signed_by: str
    """The key's fingerprint."""


def load_bundle(path: StrPath, key: StrPath) -> Bundle:
    """Verify a bundle's signature, parse it, and run its known answers.

    Args:
        path: The bundle's file.
        key: The file with home's public key, NAME.pub.

    Raises:
        TrustError: If the bundle is not what that key signed, has expired, or fails a known-answer test.

    Example:
        model = load_bundle("model.bundle", "home.pub")
        print(model.card_text)
    """
    return open_bundle(read_at_most(Path(path), LIMITS.bundle_bytes), read_at_most(Path(key), LIMITS.key_bytes))


def open_bundle(content: bytes, key_pem: bytes, day: date | None = None) -> Bundle:
    """Load a bundle from bytes. Its expiry is checked against `day`, by default today in UTC."""
    key = archive.parse_public_key(key_pem)
    members = Members(archive.verify_members(archive.unpack_archive(content), key))
    # These two keys keep their meaning in every format.
    header = parse_json(MANIFEST, members[MANIFEST])
    header = header if isinstance(header, dict) else {}
    format = header.get("format")
    written_by = header.get("written_by")
    upgrade_message = format_upgrade_message("The bundle is validly signed, but", written_by)
    if isinstance(format, int) and format > FORMAT:
        raise TrustError(f"{upgrade_message} It has format {format}, and this release reads up to {FORMAT}.")
    try:
        manifest = _parse_manifest(members)
        if manifest.expires and manifest.expires < (day or datetime.now(UTC).date()):
            raise TrustError(f"The bundle expired on {manifest.expires}. Ask home for a newer one.")
        model = parse_model(Members(members, manifest.format))
    except UnknownContentError as error:
        if is_newer_release(written_by):
            raise TrustError(f"{upgrade_message} This release does not know {error.description}.") from error
        raise
    bundle_id = sha256(members[MANIFEST]).hexdigest()
    return Bundle(**vars(model), id=bundle_id, manifest=manifest, signed_by=archive.compute_key_fingerprint(key))


def _parse_manifest(members: Members) -> Manifest:
    manifest = parse_document(MANIFEST, members[MANIFEST], Manifest)
    others = {name: content for name, content in members.items() if name != MANIFEST}
    sizes = {name: len(content) for name, content in others.items()}
    problem = "The manifest does not describe the bundle's members"
    _check_equal_items(f"{problem}: the digest of", archive.hash_members(others), manifest.digests)
    _check_equal_items(f"{problem}: the size of", sizes, manifest.sizes)
    return manifest


def parse_model(members: Members) -> Model:
    """Parse trusted members, check that they are consistent, and run the known answers."""
    members = migrate_members(members)
    task = parse_document("task.json", members["task.json"], Task)
    schema = parse_document("schema.json", members["schema.json"], FeatureSchema)
    settings = parse_document("model.json", members["model.json"], ModelSettings)
    card = parse_document("card.json", members["card.json"], Card)
    for name, outcomes in (
        ("schema.json", schema.outcome_rates if card.has_home else task.outcomes),
        ("model.json (tiers)", settings.tiers),
        ("model.json (heads)", settings.heads),
        ("card.json", card.outcomes),
    ):
        if set(outcomes) != set(task.outcomes):
            raise TrustError(f"{name} declares outcomes {list(outcomes)}; task.json declares {list(task.outcomes)}.")
    networks = {name: _build_risk_network(members, settings, index, name) for index, name in enumerate(task.outcomes)}
    model = Model(task, schema, settings, card, networks, parse_embedder(members) if task.image_features else None)
    _check_base_model(settings.base, task)
    _check_schema(model)
    answers = parse_document("known_answers.json", members["known_answers.json"], KnownAnswers)
    try:
        max_error = answers.compute_max_error(networks)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise UnknownContentError(
            "The networks cannot run the known-answer cases.", "how to run its networks"
        ) from error
    if not max_error <= TOLERANCE:
        raise TrustError(f"A known answer is wrong: off by {max_error:.2g}; expected at most {TOLERANCE:g}.")
    return model


def _build_risk_network(members: Members, settings: ModelSettings, outcome_index: int, outcome: str) -> RiskNetwork:
    networks = {}
    for stage in settings.stages:
        member_name = get_network_member_name(outcome_index, stage)
        operators = settings.base.operators if stage in settings.base.stages else OPERATORS
        networks[stage] = Network(member_name, members[member_name], operators)
    stages = Stages(outcome, networks)
    return RiskNetwork(settings.base, list(settings.signals.present.values()), settings.heads[outcome], stages)


def _check_base_model(base: DeclaredBase, task: Task) -> None:
    if isinstance(base, ExistingModel):
        expected = dict(enumerate(get_categories_by_feature(task.features).items(), 1))
        actual = dict(enumerate(base.features.items(), 1))
        _check_equal_items("The model's features disagree with the task's: feature", actual, expected)
    equations = base.equations if isinstance(base, Equations) else {}
    _check_equal_items("The model's equations disagree with the task's:", equations, task.equations)


def _check_schema(model: Model) -> None:
    task = model.task
    schema = model.schema
    has_schema = model.card.has_home or not task.equations
    expected = dict(enumerate(((name, feature.encoding) for name, feature in task.features.items() if has_schema), 1))
    actual = dict(enumerate(((name, encoding.kind) for name, encoding in schema.features.items()), 1))
    _check_equal_items("The schema's features disagree with the task's: feature", actual, expected)
    embedder = model.image_embedder
    for encoding in schema.features.values():
        if encoding.kind == "image" and embedder and (width := len(encoding.mean)) != embedder.width:
            raise TrustError(f"The schema disagrees with the image embedder: width {width}; expected {embedder.width}.")
    raw_value_stages = model.settings.base.stages if model.is_existing else ()
    for stage, network in (pair for risk in model.networks.values() for pair in risk.stages.networks.items()):
        shape = network.inputs.get("features", [schema.width])
        if stage not in raw_value_stages and shape != [schema.width]:
            raise TrustError(f"The schema disagrees with {network.name}: {schema.width} columns; expected {shape}.")
    for name, signal in model.settings.signals.present.items():
        if not signal.matches_schema(schema):
            expected_shape = f"{schema.width} columns and the outcomes {list(schema.outcome_rates)}"
            raise TrustError(f"The signal '{name}' disagrees with the schema, which has {expected_shape}.")


def _check_equal_items[Key](problem: str, actual: Mapping[Key, object], expected: Mapping[Key, object]) -> None:
    """Raise TrustError with both values of the first key at which the mappings differ."""
    for key in (*expected, *actual):
        if actual.get(key) != expected.get(key):
            values = f"is {actual.get(key)!r:.200}; expected {expected.get(key)!r:.200}"
            raise TrustError(f"{problem} {key!r:.100} {values}.")
