"""Computes the survival curves of the models that a stored fit describes."""

import numpy as np
from numpy.typing import NDArray

from checkpace._core.documents.fit import AgeFit


def fitted_survival(age: AgeFit, ages_s: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """Give the chance of reaching each age under each model that was fitted, by the model's name.

    Like the Kaplan-Meier curve, each stays at 1 until the burn-in is over.
    """
    ages_s = np.maximum(ages_s, age.from_s)
    cumulative_hazards = {}
    if age.constant_hazard_per_s:
        cumulative_hazards["constant"] = age.constant_hazard_per_s * (ages_s - age.from_s)
    if weibull := age.weibull:
        in_burn_in = (age.from_s / weibull.scale_s) ** weibull.shape
        cumulative_hazards["weibull"] = (ages_s / weibull.scale_s) ** weibull.shape - in_burn_in
    if len(age.piecewise) > 1:
        edges_s = np.array([piece.from_s for piece in age.piecewise])
        hazards = np.array([piece.hazard_per_s for piece in age.piecewise])
        time_in_piece_s = np.clip(ages_s[:, None] - edges_s, 0, np.diff(edges_s, append=np.inf))
        cumulative_hazards["piecewise"] = time_in_piece_s @ hazards
    return {name: np.exp(-hazard) for name, hazard in cumulative_hazards.items()}
