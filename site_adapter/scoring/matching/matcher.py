"""Estimates the posterior probability that each site code group is each home group.

    posterior(home h | site s)  is proportional to  prior(h | description of s) * likelihood(s | h) * balance(h)

The likelihood compares profiles, co-occurrence and frequency. A group's co-occurrence vector depends on the other
groups' matches, so matching is iterated. The constants were tuned jointly on pairs of real vocabularies, and the
results change little within a factor of two of any of them.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bundle.arrays import Floats, Integers, Mask, Sparse
from bundle.code_group import CodeGroup, compute_idf, compute_tfidf
from bundle.model import DESCRIPTION_CHARACTERS, CodesSignal
from site_adapter.features.groups import binarize_matrix, build_indicator_matrix
from site_adapter.scoring.matching.code_profiles import compute_cooccurrence, standardize_features

_WORD = re.compile(r"[^\W\d_]{2,}")  # numbers are doses and ids, which match spuriously
_NON_INITIAL_VOWEL = re.compile(r"(?<=.)[aeiouy]")
_ACCENT = re.compile("[\u0300-\u036f]")
NO_HOME_GROUP = -1

_DESCRIPTION_LOG_ODDS = 15.0  # of identical descriptions against disjoint ones
_MIN_REPORTED_COSINE = 0.3  # a lower cosine is mostly spurious; this affects the reported basis, and no weight
_PROFILE_VARIANCE = 0.01
_PROFILE_WEIGHT = 0.3
_RISK_WEIGHT = 0.5  # of the profile direction that predicts home's weights
_COOCCURRENCE_VARIANCE = 0.06
_COOCCURRENCE_WEIGHT = 0.2
_NO_DESCRIPTION_BOOST = 0.6  # the likelihood's extra weight where no description duplicates its evidence
_LOG_FREQUENCY_DEVIATION = 1.5  # the standard deviation of a group's log frequency between hospitals
_BALANCE_WEIGHT = 0.5  # how strongly each home group is drawn toward its share of home's coding
_ITERATIONS = 4
_WHITENING_RIDGE = 0.3  # added to each eigenvalue
_RISK_PENALTY = 100.0  # in nodes
_MAX_PROFILE_COMPONENTS = 64  # further ones are mostly noise
# Validity is the share of a system's descriptions that are correct.
_MAX_VALIDITY = 0.95  # below 1, so that the likelihood can override any one description
_VALIDITY_GRID = np.linspace(0, _MAX_VALIDITY, 20)
_MIN_VALIDITY = 0.15  # shuffled descriptions reach lower values by chance
_VALIDITY_CORRECTION = 2  # validity is underestimated, since a broad code's profile differs from its children's
_MAX_GROUP_MISFIT = 3  # so that one common code which home lacks does not dominate the mean
_MAX_ITERATED_GROUPS = 3_000  # the most frequent; rarer groups say little about the others
_BATCH_SIZE = 512  # site groups; bounds memory
_COUNT_BIN_RATIO = 1.15  # groups whose counts are within this ratio are treated as equally frequent
_LOG_ZERO = -1e30


@dataclass(frozen=True)
class DescriptionVectors:
    """The tf-idf trigram vectors of the site's descriptions and home's. They use no language model or synonyms.

    >>> vectors = DescriptionVectors.from_texts(["Hrt failure"], ["Heart failure", "Asthma"])
    >>> (vectors.site @ vectors.home).toarray().round(2).tolist()
    [[1.0, 0.0]]
    """

    site: Sparse
    """Shape (site groups, trigrams)."""
    home: Sparse
    """Shape (trigrams, home groups)."""

    @classmethod
    def from_texts(cls, site: Sequence[str], home: Sequence[str]) -> Self:
        texts = (unicodedata.normalize("NFKD", text[:DESCRIPTION_CHARACTERS].casefold()) for text in (*site, *home))
        word_matrix, words = _index_tokens([_WORD.findall(_ACCENT.sub("", text)) for text in texts])
        trigram_matrix, _ = _index_tokens([_split_trigrams(word) for word in words])
        matrix = binarize_matrix(word_matrix @ trigram_matrix)
        tfidf = compute_tfidf(matrix, compute_idf(matrix.sum(axis=0), matrix.shape[0])).astype(np.float32)
        return cls(tfidf[: len(site)], tfidf[len(site) :].T.tocsr())


def _split_trigrams(word: str) -> list[str]:
    """Return the trigrams of `word` without its vowels, which abbreviations omit and spellings vary.

    >>> _split_trigrams("oedema")
    [' od', 'odm', 'dm ']
    """
    padded = f" {_NON_INITIAL_VOWEL.sub('', word)} "
    return [padded[start : start + 3] for start in range(len(padded) - 2)]


def _index_tokens(documents: list[list[str]]) -> tuple[Sparse, list[str]]:
    """Return the indicator matrix of shape (documents, distinct tokens), and those tokens."""
    columns, tokens = pd.factorize(np.array([token for document in documents for token in document], object))
    rows = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
    return build_indicator_matrix(rows, columns, (len(documents), len(tokens))), list(tokens)


@dataclass(frozen=True)
class SiteGroups:
    """The site's groups to be matched."""

    names: list[CodeGroup]
    indicator_matrix: Sparse
    """Shape (nodes, groups)."""
    fixed: Integers
    """The index of each group's known home group, or NO_HOME_GROUP."""
    forbidden: dict[int, list[int]]
    """The indices of the home groups that a group must not match, by its index."""


@dataclass(frozen=True)
class MatchResult:
    """Each array has a row for each site group."""

    weights: Floats
    """The posterior mean of home's weights, with a column for each outcome."""
    best: Integers
    """The index of the most probable home group, or NO_HOME_GROUP if none is possible."""
    probability: Floats
    is_description_match: Mask
    """Whether the description favours `best`, and is substantially similar to its description."""
    misfit: float
    """About 1 or less if the groups' profiles resemble those of their matches."""


@dataclass(frozen=True)
class _GaussianLikelihood:
    """Each column of site - home is normal, with variance 1 / site count + 1 / home count + `between_variance`."""

    site: Floats
    """Shape (site groups, standardized columns)."""
    home: Floats
    between_variance: float
    """The variance of a group's true value between hospitals."""
    weight: float
    """Below 1 if the columns are redundant, or if an approximate match is sufficient."""

    def factorize_log_likelihood(self, rows: Integers, count: float, home_counts: Integers) -> tuple[Floats, Floats]:
        """Return two matrices whose product is the log likelihood, with shape (rows, home groups).

        The site groups `rows` must have about `count` nodes each. The squared distance is expanded, so that the whole
        comparison is one matrix product.
        """
        variance = 1 / count + 1 / home_counts + self.between_variance
        site = self.site[rows]
        constant = np.square(self.home).sum(axis=1) + self.home.shape[1] * variance * np.log(variance)
        left = np.column_stack([site, np.square(site).sum(axis=1), np.ones(len(site))])
        right = np.vstack([self.home.T, np.full(len(variance), -0.5), -constant / 2]) * (self.weight / variance)
        return left.astype(np.float32), right.astype(np.float32)


class GroupMatcher:
    def __init__(
        self, home: CodesSignal, site: SiteGroups, descriptions: DescriptionVectors, features: Floats, code_load: Floats
    ) -> None:
        self._site = site
        self._descriptions = descriptions
        self._counts = np.maximum(site.indicator_matrix.sum(axis=0), 1).astype(float)
        self._is_earlier = np.array([group.is_earlier for group in site.names], bool)
        self._home_counts = home.counts
        self._home_weights = np.array(list(home.weights.values()), np.float32).T
        self._home_topics = home.topics
        self._home_cooccurrence = home.cooccurrence
        self._home_shares = (self._home_counts / self._home_counts.sum()).astype(np.float32)
        self._home_frequencies = self._home_counts / home.nodes
        self._home_is_earlier = np.array([group.earlier for group in home.groups])
        self._profile_terms = self._build_profile_terms(home, features, code_load)
        self._log_balance = np.zeros(len(self._home_shares))
        self._validity = np.zeros(len(site.names), np.float32)

    def match_groups(self) -> MatchResult:
        fixed = self._site.fixed
        free = np.flatnonzero((fixed == NO_HOME_GROUP) & np.isin(self._is_earlier, self._home_is_earlier))
        frequent = free[np.argsort(-self._counts[free], kind="stable")[:_MAX_ITERATED_GROUPS]]
        self._estimate_validity(frequent)
        terms = self._profile_terms
        for _ in range(_ITERATIONS - 1):
            terms = [*self._profile_terms, self._run_iteration(frequent, terms)]
        best = fixed.copy()
        probability = (fixed != NO_HOME_GROUP).astype(float)
        weights = self._home_weights[fixed] * probability[:, None]
        is_description_match = np.zeros(len(best), bool)
        for rows in self._iter_batches(free):
            prior = self._compute_prior(rows)
            posterior = self._compute_posterior(rows, prior, terms)
            weights[rows] = posterior @ self._home_weights
            mode = posterior.argmax(axis=1)
            probability[rows] = posterior[np.arange(len(rows)), mode]
            best[rows] = np.where(probability[rows] > 0, mode, NO_HOME_GROUP)
            is_favoured = prior[np.arange(len(rows)), mode] > 2 * self._home_shares[mode]
            cosines = self._descriptions.site[rows].multiply(self._descriptions.home[:, mode].T).sum(axis=1)
            is_description_match[rows] = is_favoured & (cosines >= _MIN_REPORTED_COSINE)
        misfit = self._compute_misfit(frequent, best[frequent])
        return MatchResult(weights, best, probability, is_description_match, misfit)

    def _build_profile_terms(self, home: CodesSignal, features: Floats, code_load: Floats) -> list[_GaussianLikelihood]:
        """Compare the whitened profiles, and also their projections that predict home's weights."""
        is_present = np.append(features.any(axis=0), True)
        columns = standardize_features(features, code_load)[:, is_present]
        site_profiles = self._site.indicator_matrix.T @ columns / self._counts[:, None]
        home_profiles = home.profiles[:, is_present]
        covariance = (columns.T @ columns).astype(float) / len(columns)
        eigenvalues, eigenvectors = (array[..., -_MAX_PROFILE_COMPONENTS:] for array in np.linalg.eigh(covariance))
        whitening = eigenvectors * np.sqrt((1 + _WHITENING_RIDGE) / (eigenvalues + _WHITENING_RIDGE))
        weighted = home_profiles.T * self._home_counts
        centred = self._home_weights - self._home_shares @ self._home_weights
        risk = np.linalg.solve(weighted @ home_profiles + _RISK_PENALTY * np.eye(len(weighted)), weighted @ centred)
        risk /= np.sqrt((risk * (covariance @ risk)).sum(axis=0)) + 1e-12
        return [
            _GaussianLikelihood(site_profiles @ projection, home_profiles @ projection, _PROFILE_VARIANCE, weight)
            for projection, weight in ((whitening, _PROFILE_WEIGHT), (risk, _RISK_WEIGHT / risk.shape[1]))
        ]

    def _estimate_validity(self, groups: Integers) -> None:
        """Set the validity of each system's descriptions, by maximum likelihood of the profiles of `groups`.

        Wrong descriptions point to groups with different profiles, so their validity is 0 and they have no effect.
        """
        is_comparable = self._descriptions.site @ self._descriptions.home.sum(axis=1) > 0  # has a trigram of home's
        systems = np.array([group.system for group in self._site.names])
        for system in np.unique(systems[is_comparable]):
            in_system = is_comparable & (systems == system)
            ratios = self._compute_likelihood_ratios(groups[in_system[groups]])
            log_likelihoods = np.log1p(np.outer(_VALIDITY_GRID, ratios - 1)).sum(axis=1)
            # The added prior makes descriptions valid if the profiles are uninformative.
            estimate = _VALIDITY_GRID[np.argmax(log_likelihoods + _VALIDITY_GRID)]
            if estimate >= _MIN_VALIDITY:
                self._validity[in_system] = min(_VALIDITY_CORRECTION * estimate, _MAX_VALIDITY)

    def _compute_likelihood_ratios(self, groups: Integers) -> Floats:
        """Return the likelihood of each group's profile under its description, relative to a shuffled description."""
        ratios = [np.empty(0)]
        for is_earlier in (False, True):
            batches = list(self._iter_batches(groups[self._is_earlier[groups] == is_earlier]))
            total = np.asarray(sum(self._compute_description_prior(rows).sum(axis=0) for rows in batches))
            shuffled_prior = total / max(sum(map(len, batches)), 1)
            for rows in batches:
                likelihood = self._compute_likelihood(rows, self._profile_terms)
                marginal = (likelihood * self._compute_description_prior(rows)).sum(axis=1)
                ratios.append(marginal / (likelihood @ shuffled_prior + 1e-30))
        return np.concatenate(ratios)

    def _run_iteration(self, groups: Integers, terms: list[_GaussianLikelihood]) -> _GaussianLikelihood:
        """Match `groups`, move the balance toward under-matched home groups, and return the co-occurrence term."""
        fixed = self._site.fixed
        is_fixed = fixed != NO_HOME_GROUP
        topics = np.where(is_fixed[:, None], self._home_topics[fixed], self._home_shares @ self._home_topics)
        matched_counts = np.bincount(fixed[is_fixed], self._counts[is_fixed], len(self._home_shares)).astype(float)
        for rows in self._iter_batches(groups):
            posterior = self._compute_posterior(rows, self._compute_prior(rows), terms)
            topics[rows] = posterior @ self._home_topics
            matched_counts += self._counts[rows].astype(np.float32) @ posterior
        log_deficit = np.log(self._home_shares * (matched_counts.sum() + 1) / (matched_counts + 1))
        self._log_balance = _BALANCE_WEIGHT * (self._log_balance + log_deficit)
        cooccurrence = compute_cooccurrence(self._site.indicator_matrix, topics)
        return _GaussianLikelihood(cooccurrence, self._home_cooccurrence, _COOCCURRENCE_VARIANCE, _COOCCURRENCE_WEIGHT)

    def _iter_batches(self, groups: Integers) -> Iterator[Integers]:
        """Yield batches of `groups` with similar counts and the same `is_earlier`."""
        keys = 2 * np.round(np.log(self._counts[groups]) / np.log(_COUNT_BIN_RATIO)) + self._is_earlier[groups]
        for key in np.unique(keys):
            members = groups[keys == key]
            yield from np.split(members, range(_BATCH_SIZE, len(members), _BATCH_SIZE))

    def _compute_posterior(self, rows: Integers, prior: Floats, terms: list[_GaussianLikelihood]) -> Floats:
        posterior = self._compute_likelihood(rows, terms)
        posterior *= prior
        posterior /= posterior.sum(axis=1, keepdims=True) + 1e-30
        return posterior

    def _compute_likelihood(self, rows: Integers, terms: list[_GaussianLikelihood]) -> Floats:
        """Return likelihood times balance, scaled so that each row's maximum is 1, or 0 if no match is possible."""
        count = float(self._counts[rows].mean())
        factors = [term.factorize_log_likelihood(rows, count, self._home_counts) for term in terms]
        left, right = zip(*factors, strict=True)
        exponent = 1 + _NO_DESCRIPTION_BOOST * (1 - self._validity[rows, None])
        log_values = (exponent * np.hstack(left)) @ np.vstack(right)
        frequency = count / self._site.indicator_matrix.shape[0]
        frequency_z = np.log(frequency / self._home_frequencies) / _LOG_FREQUENCY_DEVIATION
        is_same_period = self._home_is_earlier == self._is_earlier[rows[0]]
        log_values += np.where(is_same_period, self._log_balance - frequency_z**2 / 2, _LOG_ZERO).astype(np.float32)
        for index in np.flatnonzero(np.isin(rows, list(self._site.forbidden))):
            log_values[index, self._site.forbidden[rows[index]]] = _LOG_ZERO
        log_values -= np.maximum(log_values.max(axis=1, keepdims=True), _LOG_ZERO / 2)
        return np.asarray(np.exp(log_values, out=log_values))

    def _compute_prior(self, rows: Integers) -> Floats:
        """Mix the description prior and home's shares, in proportion to the descriptions' validity."""
        validity = self._validity[rows, None]
        if not validity.any():
            return np.broadcast_to(self._home_shares, (len(rows), len(self._home_shares)))
        prior = self._compute_description_prior(rows)
        prior -= self._home_shares
        prior *= validity
        prior += self._home_shares
        return prior

    def _compute_description_prior(self, rows: Integers) -> Floats:
        prior: Floats = (self._descriptions.site[rows] @ self._descriptions.home).toarray()
        prior *= _DESCRIPTION_LOG_ODDS
        np.exp(prior, out=prior)
        prior *= self._home_shares * (self._home_is_earlier == self._is_earlier[rows[0]])
        prior /= prior.sum(axis=1, keepdims=True)
        return prior

    def _compute_misfit(self, groups: Integers, best: Integers) -> float:
        """Return the mean squared difference between the profiles of `groups` and `best`, over its expected value."""
        if not len(groups):
            return 1.0
        profiles = self._profile_terms[0]
        squared_errors = np.square(profiles.site[groups] - profiles.home[best]).mean(axis=1)
        variance = 1 / self._counts[groups] + 1 / self._home_counts[best] + profiles.between_variance
        misfits = np.minimum(squared_errors / variance, _MAX_GROUP_MISFIT)
        return float(np.average(misfits, weights=self._counts[groups]))
