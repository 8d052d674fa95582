"""The best interval under a constant hazard, for save cost C and mean time M."""

import math

from checkpace._core.solve import boundary


def young(save_s: float, mtbf_s: float) -> float:
    """Compute sqrt(2CM) (Young 1974)."""
    return math.sqrt(2 * save_s * mtbf_s)


def daly(save_s: float, mtbf_s: float) -> float:
    """Compute sqrt(2CM)(1 + sqrt(f)/3 + f/9) - C with f = C/2M, or M if f >= 1 (Daly 2006)."""
    f = save_s / (2 * mtbf_s)
    if f >= 1:
        return mtbf_s
    return young(save_s, mtbf_s) * (1 + math.sqrt(f) / 3 + f / 9) - save_s


def exact(save_s: float, mtbf_s: float) -> float:
    """Compute M(1 + W0(-exp(-1 - C/M))), from the root x = T/M of -x - ln(1 - x) = C/M."""
    return mtbf_s * boundary(lambda x: -x - math.log1p(-x) < save_s / mtbf_s, 1e-12, 1 - 1e-15)
