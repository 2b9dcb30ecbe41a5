"""Passes over images, merged so that several classes read each image and build its pyramid once.

The training of a class is a coroutine that awaits each pass it needs. `gather` advances several
coroutines to their next pass, and `run_passes` executes those as one. No event loop or thread is
involved, so the order of all steps is deterministic.
"""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from fastpyr.cluster.runner import Runner
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.multi_class import find_all_candidates
from fastpyr.core.imaging.image_source import to_image_source
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.flows.engine.job import get_pyramid
from fastpyr.flows.engine.mapping import map_images
from fastpyr.flows.training.data import ImageKey, get_image_key
from fastpyr.storage.io.refs import ImageData, ImageRef

logger = logging.getLogger(__name__)


class ImageFunction(NamedTuple):
    """What a worker calls for an image. The image's own arguments follow those shown here.

    - without `model`: `function(rgb)`
    - with `model`: `function(model, pyramid)`
    - with `needs_candidates` too: `function(model, pyramid, candidates)`
    """

    function: Callable[..., Any]
    model: Detector | None = None
    needs_candidates: bool = False


class ImagePass(NamedTuple):
    """`add_result` gets the index and result of each readable image, in no particular order."""

    function: ImageFunction
    refs: Sequence[ImageRef]
    get_arguments: Callable[[int], tuple[Any, ...]]  # called when the image is submitted
    add_result: Callable[[int, Any], None]


@dataclass(frozen=True)
class PassRequest:
    """Awaiting it suspends a coroutine until `passes` have run, along with those of the others."""

    passes: Sequence[ImagePass] = ()

    def __await__(self) -> Generator[Sequence[ImagePass]]:
        yield self.passes


async def map_pixels[T](
    function: Callable[..., T], refs: Sequence[ImageRef], *arguments: Sequence[object]
) -> dict[int, T]:
    """Return `function(rgb, ...)` of each readable image, by ascending index in `refs`.

    Each of `arguments` has a value for each image.
    """
    return await _collect_results(ImageFunction(function), refs, arguments)


async def map_pyramids[T](
    function: Callable[..., T],
    model: Detector,
    refs: Sequence[ImageRef],
    *arguments: Sequence[object],
) -> dict[int, T]:
    """Like `map_pixels`, for `function(model, pyramid, ...)`. The pyramid may have more levels."""
    return await _collect_results(ImageFunction(function, model), refs, arguments)


async def map_candidates[T](
    function: Callable[..., T],
    model: Detector,
    refs: Sequence[ImageRef],
    *arguments: Sequence[object],
) -> dict[int, T]:
    """Like `map_pyramids`, for `function(model, pyramid, candidates, ...)`."""
    return await _collect_results(ImageFunction(function, model, True), refs, arguments)


async def _collect_results(
    function: ImageFunction, refs: Sequence[ImageRef], arguments: Sequence[Sequence[object]]
) -> dict[int, Any]:
    def get_arguments(index: int) -> tuple[object, ...]:
        return tuple(values[index] for values in arguments)

    results: dict[int, Any] = {}
    await PassRequest([ImagePass(function, refs, get_arguments, results.__setitem__)])
    return {index: results[index] for index in sorted(results)}


async def gather[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Return the result of each of `awaitables`. Their first passes merge, then their second."""
    pending = dict(enumerate(awaitable.__await__() for awaitable in awaitables))
    results = {}
    try:
        while pending:
            passes: list[ImagePass] = []
            for index, steps in list(pending.items()):
                try:
                    passes += next(steps)
                except StopIteration as stop:
                    results[index] = stop.value
                    del pending[index]
            if pending:
                await PassRequest(passes)
    finally:
        for steps in pending.values():
            steps.close()
    return [results[index] for index in sorted(results)]


def run_passes[T](runner: Runner, awaitable: Awaitable[T]) -> T:
    """Execute the passes that `awaitable` requests, and return its result."""
    with closing(awaitable.__await__()) as steps:
        while True:
            try:
                passes = next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
            if passes := [image_pass for image_pass in passes if image_pass.refs]:
                _run_merged_pass(runner, passes)


def _run_merged_pass(runner: Runner, passes: Sequence[ImagePass]) -> None:
    # The longest pass sets the order, because a container is read quickest in listing order.
    passes = sorted(passes, key=lambda image_pass: -len(image_pass.refs))
    refs: dict[ImageKey, ImageRef] = {}
    calls: dict[ImageKey, list[tuple[int, int]]] = defaultdict(list)
    for pass_index, image_pass in enumerate(passes):
        for index, ref in enumerate(image_pass.refs):
            refs.setdefault(get_image_key(ref), ref)
            calls[get_image_key(ref)].append((pass_index, index))
    arguments = (
        [(pass_index, passes[pass_index].get_arguments(index)) for pass_index, index in image_calls]
        for image_calls in calls.values()
    )
    task = _MergedFunctions([image_pass.function for image_pass in passes])
    reads_planes = any(model and model.spec.reads_planes for _, model, _ in task.functions)
    outcomes = map_images(runner, task, list(refs.values()), arguments, reads_planes=reads_planes)
    for outcome, image_calls in zip(outcomes, calls.values(), strict=True):
        if outcome.error:
            logger.warning("Skipping %r: %s", outcome.ref.name, outcome.error)
            continue
        for (pass_index, index), result in zip(image_calls, outcome.value, strict=True):
            passes[pass_index].add_result(index, result)


@dataclass(frozen=True)
class _MergedFunctions:
    functions: Sequence[ImageFunction]

    def __call__(self, image: ImageData, calls: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        """Return the result of each function index and its arguments in `calls`."""
        functions = [self.functions[index] for index, _ in calls]
        pyramids, candidates = _scan_image(image, functions)
        results = []
        for (function, model, needs_candidates), (_, arguments) in zip(
            functions, calls, strict=True
        ):
            if model is None:
                assert not isinstance(image, Pyramid), "map_pixels takes no image of a store"
                results.append(function(to_image_source(image).get_rgb(), *arguments))
            elif needs_candidates:
                results.append(function(model, pyramids[model.spec], candidates[model], *arguments))
            else:
                results.append(function(model, pyramids[model.spec], *arguments))
        return results


def _scan_image(
    image: ImageData, functions: Sequence[ImageFunction]
) -> tuple[dict[PyramidSpec, Pyramid], dict[Detector, Detections]]:
    """Return one pyramid for all models of a spec, and the candidates that `functions` need."""
    models_by_spec: dict[PyramidSpec, dict[Detector, bool]] = defaultdict(dict)
    for _, model, needs_candidates in functions:
        if model is not None:
            models = models_by_spec[model.spec]
            models[model] = needs_candidates or models.get(model, False)
    pyramids = {}
    candidates: dict[Detector, Detections] = {}
    for spec, models in models_by_spec.items():
        level_range = reduce(LevelRange.union, (model.level_range for model in models))
        pyramids[spec] = get_pyramid(image, spec, level_range)
        scanning = [model for model, needs_candidates in models.items() if needs_candidates]
        candidates.update(zip(scanning, find_all_candidates(scanning, pyramids[spec]), strict=True))
    return pyramids, candidates
