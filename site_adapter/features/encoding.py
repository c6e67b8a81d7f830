"""Encodes feature values as model input, under the bundle's feature schema.

Columns are centred so that zero means "unknown", which is what a feature that the whole site lacks gets. A value that
one stay lacks has an indicator column, since the decision not to measure is informative.
"""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bundle.arrays import Floats
from bundle.schema import CategoryEncoding, FeatureSchema, ImageEncoding, NumberEncoding, TextEncoding
from bundle.task import Task

_WORD_PATTERN = re.compile(r"[^\W\d_]{2,30}")
_IMAGE_BATCH_SIZE = 16_384
_MAX_IMAGE_SCORE = 4  # standard deviations


def encode_features(
    values: pd.DataFrame, images: Floats, schema: FeatureSchema, absent: Collection[str] = ()
) -> Floats:
    """Return a float32 matrix of nodes by `schema.width`."""
    matrix = np.zeros((len(values), schema.width), np.float32)
    for name, columns in schema.columns.items():
        if name in values and name not in absent:
            match encoding := schema.features[name]:
                case NumberEncoding():
                    matrix[:, columns] = _encode_numbers(values[name].to_numpy(float), encoding)
                case CategoryEncoding():
                    matrix[:, columns] = _encode_categories(values[name], encoding)
                case ImageEncoding():
                    matrix[:, columns] = _encode_images(images, encoding)
                case TextEncoding():
                    matrix[:, columns] = _encode_texts(values[name], encoding)
    return matrix


def tokenize_texts(texts: pd.Series) -> pd.Series:
    """Return each distinct word of each text, under the text's index. Numbers are omitted: they may be ids or dates.

    >>> sorted(tokenize_texts(pd.Series(["Chest pain, 2 days", None])))
    ['chest', 'days', 'pain']
    """
    return texts.dropna().astype(object).map(_split_words).explode().dropna()


def _split_words(text: str) -> set[str]:
    return set(_WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold()))


def _encode_numbers(values: Floats, encoding: NumberEncoding) -> Floats:
    if not encoding.knots:
        return np.zeros((len(values), 2))
    is_missing = np.isnan(values)
    scores = np.interp(values, encoding.knots, ndtri(encoding.ranks))
    return np.column_stack([np.where(is_missing, 0, scores), is_missing - encoding.missing_rate])


def _encode_images(embeddings: Floats, encoding: ImageEncoding) -> Floats:
    is_missing = np.isnan(embeddings[:, 0])
    components = np.reshape(encoding.components, (-1, len(encoding.mean)))
    batches = np.array_split(embeddings, 1 + len(embeddings) // _IMAGE_BATCH_SIZE)
    scores = np.vstack([(batch - np.array(encoding.mean)) @ components.T for batch in batches])
    scores = np.nan_to_num(scores).clip(-_MAX_IMAGE_SCORE, _MAX_IMAGE_SCORE)
    return np.column_stack([scores, is_missing - encoding.missing_rate])


def _encode_categories(values: pd.Series, encoding: CategoryEncoding) -> Floats:
    codes, categories = values.array.factorize()
    columns = {category: column for column, category in enumerate(encoding.shares)}
    # A missing value has the code -1, which selects the last element.
    value_columns = np.array([*(columns.get(category, -1) for category in categories), -1])[codes]
    shares = np.array(list(encoding.shares.values())) * (1 - encoding.missing_rate)
    return np.asarray((value_columns[:, None] == np.arange(len(shares))) - shares)


def _encode_texts(texts: pd.Series, encoding: TextEncoding) -> Floats:
    codes, distinct_texts = texts.array.factorize()
    columns = {word: column for column, word in enumerate(encoding.idf)}
    weights = np.zeros((len(distinct_texts) + 1, encoding.width), np.float32)  # the last row is for a missing text
    for row, text in enumerate(distinct_texts.tolist()):
        for word in _split_words(text) & columns.keys():
            weights[row, columns[word]] = encoding.idf[word]
    weights /= np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-9)
    return np.asarray(weights[codes])


def build_raw_value_matrix(task: Task, values: pd.DataFrame, absent: Collection[str] = ()) -> Floats:
    """Return a matrix of nodes by features. A category is the index of its value; text and missing values are NaN."""
    matrix = np.full((len(values), len(task.features)), np.nan)
    for column, (name, feature) in enumerate(task.features.items()):
        if name not in values or name in absent:
            continue
        if feature.categories:
            indices = pd.Index(feature.categories, dtype="str").get_indexer(values[name])
            matrix[:, column] = np.where(indices < 0, np.nan, indices)
        elif feature.encoding == "number":
            matrix[:, column] = values[name].to_numpy(float)
    return matrix
