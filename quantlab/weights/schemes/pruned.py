"""Tell a pruned weight, whose zeros must stay zero, from one that has a few zeros by chance."""

from typing import Any

import numpy as np

_LEAST_SHARE = 0.02


def pruned_places(matrix: Any) -> Any:
    """Where an array or a tensor is zero, or None if it was not pruned."""
    zeros = matrix == 0
    count = np.count_nonzero(zeros) if isinstance(zeros, np.ndarray) else zeros.count_nonzero()
    return zeros if count >= _LEAST_SHARE * zeros.shape[0] * zeros.shape[1] else None
