"""Ridge logistic regression with an offset, and the calibration statistics that it estimates.

It is written by hand because scikit-learn has no offset, and no penalty or prior mean for each coefficient.
"""

import numpy as np
from scipy.special import expit

from bundle.arrays import Floats, Sparse


def compute_log_loss(labels: Floats, logits: Floats) -> Floats:
    return np.asarray(np.logaddexp(0, logits) - labels * logits)


def build_hinge_features(features: Floats) -> Floats:
    """Split each column into its positive and negative part, since both high and low values can raise a risk.

    >>> build_hinge_features(np.array([[2.0], [-3.0]])).tolist()
    [[2.0, 0.0], [0.0, -3.0]]
    """
    return np.hstack([np.maximum(features, 0), np.minimum(features, 0)])


def fit_logistic(
    inputs: Floats | Sparse,
    labels: Floats,
    penalty: Floats | float,
    *,
    offset: Floats | float = 0.0,
    weights: Floats | None = None,
    prior: Floats | float = 0.0,
    intercept_penalty: float = 1e-6,
) -> tuple[Floats, float]:
    """Return the coefficients and intercept that minimize the summed log loss + penalty / 2 * (coefficient - prior)^2.

    >>> coefficients, intercept = fit_logistic(np.array([[-1.0], [1.0]]), np.array([0.0, 1.0]), penalty=1.0)
    >>> coefficients.round(2).tolist(), round(abs(intercept), 2)
    ([0.67], 0.0)
    """
    from scipy.optimize import minimize  # slow to import, and scoring does not need it

    weights = np.ones(len(labels)) if weights is None else weights
    inputs = inputs.astype(float)
    transposed = inputs.T
    penalties = np.append(np.broadcast_to(penalty, inputs.shape[1]), intercept_penalty)
    prior_means = np.append(np.broadcast_to(prior, inputs.shape[1]), 0.0)
    rate = np.clip(np.average(labels, weights=weights), 0.01, 0.99)
    # Preconditioning by each coefficient's approximate standard error makes L-BFGS converge in few iterations.
    scale = (rate * (1 - rate) * np.append((inputs * inputs).T @ weights, weights.sum()) + penalties + 1e-9) ** -0.5

    def compute_loss_and_gradient(scaled_deviations: Floats) -> tuple[float, Floats]:
        deviations = scaled_deviations * scale
        logits = offset + inputs @ (prior_means + deviations)[:-1] + deviations[-1]
        residuals = weights * (expit(logits) - labels)
        loss = weights @ compute_log_loss(labels, logits) + penalties @ deviations**2 / 2
        return float(loss), scale * (np.append(transposed @ residuals, residuals.sum()) + penalties * deviations)

    options = {"gtol": 1e-3, "ftol": 1e-13, "maxiter": 500}
    result = minimize(compute_loss_and_gradient, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options=options)
    parameters = prior_means + scale * result.x
    return parameters[:-1], float(parameters[-1])


def compute_calibration_slope(labels: Floats, logits: Floats) -> float:
    """Fit b in logit P(y) = a + b * logits, without a penalty."""
    return float(fit_logistic((logits - logits.mean())[:, None], labels, 0.0, prior=1.0)[0][0])


def compute_calibration_intercept(labels: Floats, logits: Floats) -> float:
    """Fit a in logit P(y) = a + logits.

    >>> round(compute_calibration_intercept(np.array([1.0, 0.0, 0.0, 0.0]), np.zeros(4)), 2)
    -1.1
    """
    return fit_logistic(np.empty((len(labels), 0)), labels, 0.0, offset=logits)[1]


def compute_rate_shift(logits: Floats, weights: Floats, rate: float) -> float:
    """Return the shift of `logits` that makes the weighted mean risk equal `rate`.

    It is the intercept of a logistic regression in which every label is `rate`.

    >>> round(compute_rate_shift(np.zeros(3), np.ones(3), 0.2), 3)
    -1.386
    """
    if not weights.any():
        return 0.0
    return fit_logistic(np.empty((len(logits), 0)), np.full(len(logits), rate), 0.0, offset=logits, weights=weights)[1]
