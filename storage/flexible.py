"""Saving and loading a fitted flexible feature."""

from sklearn.utils.validation import check_is_fitted

from fastpyr.core.descriptors.flexible import Network
from fastpyr.core.descriptors.transformers import FlexibleFeature
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import translate_format_errors
from fastpyr.storage.io.npz import unpack_arrays, write_arrays
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url

FORMAT = "fastpyr-flexible-feature"
VERSION = 1


def save_flexible(feature: FlexibleFeature, path: Location) -> None:
    """Write a fitted feature to a path or URL."""
    check_is_fitted(feature)
    network = feature.network_
    header = {"format": FORMAT, "version": VERSION, "inputs": network.input_count}
    arrays = {
        "pools": network.pools,
        "means": network.means,
        "weights": network.weights,
        "afferents": network.afferents,
    }
    write_arrays(path, header, arrays)


def load_flexible(path: Location) -> FlexibleFeature:
    """Read a feature that `save_flexible` wrote."""
    url = to_absolute_url(path)
    name = redact_url(url)
    with translate_format_errors(name, "a flexible feature"):
        header, arrays = unpack_arrays(files.read_bytes(url), name, FORMAT, VERSION)
        network = Network(
            input_count=int(header["inputs"]),
            pools=arrays["pools"],
            means=arrays["means"],
            weights=arrays["weights"],
            afferents=arrays["afferents"],
        )
    return FlexibleFeature.from_network(network)
