"""A sweep's file names are part of format version 1."""

from types import SimpleNamespace

import pytest

from fastpyr.flows.studies.sweep.grid import Variant
from fastpyr.flows.studies.sweep.names import compute_data_key, compute_model_name

# Computed by commit 69f3726.
RELEASED_DIGESTS = [
    ({}, "af1b74aea41aa504f16f639a"),
    (
        {"preset": "paper", "held_out": 0.2, "decorrelate": True, "cell": 2},
        "4130366a8f58d95494fd0738",
    ),
    ({"kind": "icf", "across_scale": "detector", "lambda": 0.2}, "4504b1a267a67b245b1b4d2f"),
    ({"kind": "dpm", "parts": 2}, "b9b5d5429cf68a196a317b1c"),
    ({"channels": "gray+luv+hog+dog+local-std"}, "3a1936fdb1ad5ec92ec3d9c8"),
    ({"channels": "fhog"}, "a031e7a077d017b8490c149f"),
    ({"channels": "gradient-histogram"}, "12eb28b507b7f6fe1f184cad"),
    ({"channels": "normalized-gradient-histogram"}, "b3536f3007c5aab402302a12"),
]


@pytest.mark.parametrize(("options", "expected_digest"), RELEASED_DIGESTS, ids=str)
def test_model_name_matches_the_first_release(options, expected_digest):
    variant = Variant.from_options(options)
    data = SimpleNamespace(
        label="ring", compute_digests=dict, store_specs=[variant.plan.config.spec]
    )
    name = compute_model_name(compute_data_key(data), variant, seed=1)
    assert name == f"models/{expected_digest}.npz"
