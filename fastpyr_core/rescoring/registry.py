"""The kinds of rescorer, by the name that model files store."""

from pkgutil import resolve_name

from fastpyr.core.rescoring.base import Rescorer
from fastpyr.errors import InputError

# Classes are imported on first use, so that a job loads only the kinds that it runs.
RESCORER_KINDS = {
    "boosted_trees": "fastpyr.core.rescoring.boosted_trees:BoostedTreeRescorer",
    "neural": "fastpyr.core.rescoring.neural:NeuralRescorer",
}


def get_rescorer_class(kind: str) -> type[Rescorer]:
    if kind not in RESCORER_KINDS:
        raise InputError(f"rescorer kind must be one of {', '.join(RESCORER_KINDS)}; got {kind!r}")
    rescorer_class: type[Rescorer] = resolve_name(RESCORER_KINDS[kind])
    return rescorer_class
