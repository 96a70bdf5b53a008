"""The system's noise, told apart from the dynamics model's error.

A held-out residual is their sum. Models that were trained independently make different errors but leave the
same noise, so their variance measures the error, and the rest of the residuals' variance is noise.
"""

import numpy as np

from ope.nuisance.dynamics.residuals import ResidualSampler

# Networks share a part of their errors, which their variance does not show. On deterministic systems the
# squared held-out error is about this multiple of that variance, or less.
ERROR_PER_VARIANCE = 3


class NoiseModel:
    """Resamples the held-out residuals of similar steps, and shrinks them to the noise that they contain.

    Args:
        context: The inputs and the predicted outcome of each held-out step.
        residual: Its residual, of shape (row_count, outcome_count).
        model_variance: The variance between the models' predictions, of the same shape.
        rng: For the grouping of similar steps.
    """

    def __init__(
        self, context: np.ndarray, residual: np.ndarray, model_variance: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._sampler = ResidualSampler(context, residual, rng)
        total, error = (self._sampler.average_by_group(v) for v in (np.square(residual), model_variance))
        self._scale = np.sqrt((1 - ERROR_PER_VARIANCE * error / (total + 1e-300)).clip(0))

    def get_noise_scale(self, context: np.ndarray) -> np.ndarray:
        """Return the noise's standard deviation relative to the residual's, for each row and outcome."""
        return self._scale[self._sampler.find_groups(context)]

    def sample(
        self, context: np.ndarray, uniform: np.ndarray, includes_error: np.ndarray | bool = False
    ) -> np.ndarray:
        """Sample the noise of each row, or the whole residual where the mask `includes_error` is set."""
        group = self._sampler.find_groups(context)
        return self._sampler.sample(group, uniform) * np.maximum(
            self._scale[group], np.reshape(includes_error, (-1, 1))
        )
