"""The K-sample bound, log (1/K) Σ w, accumulated in float64 in memory that does not grow with K."""

import numpy as np


class RunningLogMeanExp:
    def __init__(self, images: int) -> None:
        self.log_sum = np.full(images, -np.inf)
        self.count = 0

    def add(self, log_weights: np.ndarray) -> None:
        """Take in more draws: [images, draws]."""
        with np.errstate(invalid="ignore"):  # a NaN weight makes its image's bound NaN
            self.log_sum = np.logaddexp(self.log_sum, np.logaddexp.reduce(log_weights, axis=1))
        self.count += log_weights.shape[1]

    @property
    def value(self) -> np.ndarray:
        return self.log_sum - np.log(self.count)
