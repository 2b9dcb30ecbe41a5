"""Importing this loads the kernels, so that processes forked afterwards need not."""

import fastpyr
from benchmarks.common import ACF_INRIA, load_photos

fastpyr.load_model(ACF_INRIA).detect(load_photos(count=1)[0])
