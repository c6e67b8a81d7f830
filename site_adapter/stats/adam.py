"""The Adam optimizer, for the small networks that are trained in NumPy."""

from collections.abc import Sequence

import numpy as np

from bundle.arrays import Floats

# The defaults of torch.optim.Adam, with which a test compares this class.
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


class Adam:
    """Updates the arrays of `parameters` in place. `weight_decay` is an L2 penalty, added to each gradient.

    >>> weights = np.zeros(2)
    >>> Adam([weights]).step([np.array([3.0, -0.5])], learning_rate=0.1)
    >>> weights.round(3).tolist()
    [-0.1, 0.1]
    """

    def __init__(self, parameters: Sequence[Floats], weight_decay: float = 0.0) -> None:
        self._parameters = parameters
        self._weight_decay = weight_decay
        self._moments = [(np.zeros_like(parameter), np.zeros_like(parameter)) for parameter in parameters]
        self._step_count = 0

    def step(self, gradients: Sequence[Floats], learning_rate: float) -> None:
        self._step_count += 1
        step_size = learning_rate / (1 - _BETA_1**self._step_count)
        bias_correction = 1 - _BETA_2**self._step_count
        for parameter, loss_gradient, moments in zip(self._parameters, gradients, self._moments, strict=True):
            first_moment, second_moment = moments
            gradient = loss_gradient + self._weight_decay * parameter
            first_moment += (1 - _BETA_1) * (gradient - first_moment)
            second_moment += (1 - _BETA_2) * (gradient**2 - second_moment)
            parameter -= step_size * first_moment / (np.sqrt(second_moment / bias_correction) + _EPSILON)
