"""The papers' neural baselines in PyTorch: an MLP with entity embeddings, and DistilBERT on code descriptions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from bundle.arrays import Floats, Integers
from bundle.errors import UsageError
from bundle_builder.comparison.trial import BaselineInputs, BaselineSettings, Predictor
from site_adapter.progress import track_progress

_EMBEDDING_WIDTH = 32
_MAX_TOKENS = 128


def fit_mlp(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    """Fit layers of 256 and 128 units on the features and the summed embeddings of the code groups."""
    torch.manual_seed(settings.seed)
    # One extra row, since torch does not allow an empty embedding table.
    embeddings = nn.EmbeddingBag(len(inputs.codes.names) + 1, _EMBEDDING_WIDTH, mode="sum", include_last_offset=True)
    nn.init.normal_(embeddings.weight, std=0.05)
    layers = nn.Sequential()
    for input_width, width in ((inputs.features.shape[1] + _EMBEDDING_WIDTH, 256), (256, 128)):
        layers.extend([nn.Linear(input_width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.4)])
    layers.append(nn.Linear(128, 1))

    def forward(batch: BaselineInputs) -> Tensor:
        groups = batch.codes.indicator_matrix
        indices = torch.tensor(groups.indices, device=settings.device).long()
        offsets = torch.tensor(groups.indptr, device=settings.device).long()
        features = torch.tensor(batch.features, dtype=torch.float32, device=settings.device)
        logits: Tensor = layers(torch.hstack([features, embeddings(indices, offsets)]))
        return logits[:, 0]

    network = nn.ModuleList([embeddings, layers])
    return _train_network("the MLP", network, forward, inputs, labels, settings, epochs=6, batch_size=128, lr=1e-3)


def fit_distilbert(inputs: BaselineInputs, labels: Floats, settings: BaselineSettings) -> Predictor:
    """Fine-tune every layer on the descriptions alone, without the features."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()  # it would report that the new head is untrained
    logging.disable_progress_bar()
    torch.manual_seed(settings.seed)
    try:
        tokenizer = AutoTokenizer.from_pretrained(settings.language_model)
        network = AutoModelForSequenceClassification.from_pretrained(
            settings.language_model, num_labels=1, use_safetensors=True, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"The language model '{settings.language_model}' cannot be loaded. Give --language-model a name on "
            "huggingface.co, or a directory with a tokenizer and safetensors weights."
        ) from error

    def forward(batch: BaselineInputs) -> Tensor:
        tokens = tokenizer(batch.texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
        tokens = tokens.to(settings.device)
        logits: Tensor = network(tokens["input_ids"], tokens["attention_mask"])[0]
        return logits[:, 0]

    return _train_network("DistilBERT", network, forward, inputs, labels, settings, epochs=2, batch_size=16, lr=3e-5)


def _train_network(
    title: str,
    network: nn.Module,
    forward: Callable[[BaselineInputs], Tensor],
    inputs: BaselineInputs,
    labels: Floats,
    settings: BaselineSettings,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
) -> Predictor:
    def split_batches(rows: Integers) -> list[Integers]:
        """Split evenly, since batch norm fails on a last batch of one row."""
        return np.array_split(rows, max(1, len(rows) // batch_size))

    rng = np.random.default_rng(settings.seed)
    steps = [rows for _ in range(settings.scale_count(epochs)) for rows in split_batches(rng.permutation(len(labels)))]
    optimizer = torch.optim.AdamW(network.to(settings.device).train().parameters(), lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(steps))
    for rows in track_progress(steps, f"Training {title}"):
        optimizer.zero_grad()
        target = torch.tensor(labels[rows], dtype=torch.float32, device=settings.device)
        binary_cross_entropy_with_logits(forward(inputs[rows]), target).backward()
        optimizer.step()
        scheduler.step()
    network.eval()

    def predict_logits(nodes: BaselineInputs) -> Floats:
        batches = track_progress(split_batches(np.arange(len(nodes.features))), f"Running {title}")
        with torch.no_grad():
            return np.concatenate([forward(nodes[rows]).cpu().double().numpy() for rows in batches])

    return predict_logits
