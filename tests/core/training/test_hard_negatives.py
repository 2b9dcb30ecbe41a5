import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.training.hard_negatives import Negatives, TopKNegatives

SMALL_INTEGERS = st.integers(0, 3)
WINDOWS = st.tuples(
    st.sampled_from(["a", "B", "é", "a/b"]), SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS
)


@given(st.dictionaries(WINDOWS, SMALL_INTEGERS, min_size=1), st.integers(1, 12), st.integers(1, 7))
def test_top_negatives_are_independent_of_batching(scores, top, batch_size):
    """With so few distinct scores, the cutoff nearly always falls inside a tie."""
    negatives = Negatives(
        np.array([window[0] for window in scores], object),
        np.array(list(scores.values()), np.float32),
        np.zeros((len(scores), 4)),
        np.array([window[1:] for window in scores], np.int32),
        np.zeros((len(scores), 0), np.uint8),
    )
    top_negatives = TopKNegatives(top)
    for start in range(0, len(scores), batch_size):
        top_negatives.add(negatives[start : start + batch_size])
    result = top_negatives.select_top()
    actual = [(name, *window) for name, window in zip(result.images, result.windows, strict=True)]
    assert actual == sorted(scores, key=lambda window: (-scores[window], window))[:top]
