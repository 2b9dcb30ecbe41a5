"""The content of a job's output, for comparison with that of another run."""

import hashlib

import numpy as np
import xarray as xr

import fastpyr
from tests.helpers.sources import read_result_table


def read_job_output(kind, output):
    """Return a value that depends neither on the shards nor on where the images were."""
    if kind == "detect":
        images = read_result_table(output, "images").drop(columns="path")
        return read_result_table(output).to_csv(), images.to_csv()
    if kind == "mine":
        variables = xr.open_zarr(output).variables
        return {name: variable.values.tolist() for name, variable in variables.items()}
    if kind == "train":
        with np.load(output) as arrays:
            return {name: array.tobytes() for name, array in arrays.items()}
    store = fastpyr.open_pyramids(output)
    digests = {}
    for name in store:
        pyramid = store.pyramid(name)
        values = (np.ascontiguousarray(pyramid.values(level.index)) for level in pyramid.levels)
        digests[name] = hashlib.sha256(b"".join(values)).hexdigest()
    return digests
