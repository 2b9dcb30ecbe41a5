"""Which candidates `mine` extracts during its scan, so that it need not read their images again.

This is only a cache. A top negative that it misses is extracted at the end of the job.
"""

from dataclasses import dataclass, field
from math import ceil, inf

import numpy as np

from fastpyr.core.common.arrays import Float32Array

MAX_IMAGES_PER_NEGATIVE = 8  # above this, few images have to be read again
MAX_IMAGES = 200_000  # the driver holds this many references to count them

_RATE_MARGIN = 1.4  # covers the error in a worker's estimate of the final minimum score
_MAX_EXCESS = 2  # over the expected count, which matters if scores rise through the collection
_UPDATE_FACTOR = 1.1  # the growth in the image count between two estimates


@dataclass
class TopScoreEstimator:
    """Predicts, from the images that one worker has seen, which scores will be among the top."""

    _scores: list[Float32Array] = field(default_factory=list)  # for each image
    _min_score: float = -inf
    _next_update: float = 0
    _selected_count: int = 0

    def count_likely_top(self, scores: Float32Array, negatives_per_image: float) -> int:
        """Add an image's descending `scores`, and return how many of them to extract."""
        self._scores.append(scores)
        image_count = len(self._scores)
        expected_count = ceil(_RATE_MARGIN * negatives_per_image * image_count)
        if image_count >= self._next_update:
            self._next_update = _UPDATE_FACTOR * image_count
            top_scores = np.sort(np.concatenate(self._scores))[-expected_count:]
            self._min_score = float(top_scores[0]) if len(top_scores) == expected_count else -inf
        if self._selected_count >= _MAX_EXCESS * expected_count:
            return 0
        count = int(np.count_nonzero(scores >= self._min_score))
        self._selected_count += count
        return count
