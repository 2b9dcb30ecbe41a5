"""The result of a context study, as JSON and as text."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Float64Array
from fastpyr.flows.engine.summary import MAX_SHOWN_FAILURES
from fastpyr.flows.studies.context.experiments import EqualErrorRates
from fastpyr.flows.studies.context.samples import SCALES

DISPLAY_NAMES = {
    "hog": "HoG",
    "hmax": "HMAX",
    "gentleboost": "gentleBoost",
    "svm": "SVM",
    "best_single_scale": "A: best single scale",
    "three_scales": "B: three scales",
    "fhog": "C: FHoG",
    "flexible": "D: flexible feature",
    "raw_pixels": "raw foveated pixels",
}


def compute_split_std(errors: Any) -> Any:
    """Return the standard deviation over the splits."""
    return np.std(errors, axis=-1, ddof=1)


@dataclass(frozen=True, eq=False, repr=False)
class ContextStudy:
    """The result of `fastpyr.context_study`. `eer`, `best_scale` and `advice` summarize it."""

    label: str
    output: str
    objects: int
    left_out: int  # objects beyond the limit, unreadable, or with no matching negative
    from_empty_images: int  # negatives
    images: int
    failures: dict[str, str]
    errors: EqualErrorRates

    def get_errors(self, descriptor: str, classifier: str = "gentleboost") -> Float64Array:
        """Return equal error rates with shape (scale, split)."""
        return np.array(self.errors.by_scale[descriptor][classifier])

    @property
    def best(self) -> tuple[str, int]:
        """The descriptor and the index in `SCALES` with gentleBoost's lowest mean error.

        Ties go to the scale nearest to 1.
        """

        def get_rank(candidate: tuple[str, int]) -> tuple[float, float]:
            descriptor, index = candidate
            return self.get_errors(descriptor)[index].mean(), abs(np.log(SCALES[index]))

        return min(product(self.errors.by_scale, range(len(SCALES))), key=get_rank)

    @property
    def best_scale(self) -> float:
        return SCALES[self.best[1]]

    @property
    def good_scales(self) -> tuple[float, float]:
        """The range of scales around the best one with errors within its standard deviation."""
        descriptor, best_index = self.best
        errors = self.get_errors(descriptor)
        max_error = errors[best_index].mean() + compute_split_std(errors[best_index])
        is_within_std = errors.mean(axis=1) <= max_error
        first_index = last_index = best_index
        while first_index > 0 and is_within_std[first_index - 1]:
            first_index -= 1
        while last_index + 1 < len(is_within_std) and is_within_std[last_index + 1]:
            last_index += 1
        return SCALES[first_index], SCALES[last_index]

    @property
    def conditions(self) -> dict[str, list[float]]:
        """Each split's error under the paper's conditions A to D, and on raw pixels."""
        name, index = self.best
        return {
            "best_single_scale": self.get_errors(name)[index].tolist(),
            "three_scales": self.errors.three_scales[name],
            "fhog": self.errors.fhog,
            "flexible": self.errors.flexible,
            "raw_pixels": self.errors.raw_pixels,
        }

    @property
    def eer(self) -> dict[str, float]:
        return {name: float(np.mean(errors)) for name, errors in self.conditions.items()}

    @property
    def advice(self) -> str:
        low, high = self.good_scales
        text = f"Use a square of {self.best_scale:.3g} times the object's longer side"
        text += f"; from {low:.3g} to {high:.3g} is about as good." if low < high else "."
        conditions = self.conditions
        name = min(("three_scales", "fhog"), key=self.eer.__getitem__)
        gains = np.subtract(conditions["best_single_scale"], conditions[name])
        if gains.mean() > compute_split_std(gains):
            return f"{text} Several fields of view at once do better still ({DISPLAY_NAMES[name]})."
        return f"{text} Several fields of view at once bring no clear gain."

    def to_dict(self) -> dict[str, Any]:
        return {
            "eer": self.eer,
            "spread": {
                name: float(compute_split_std(errors)) for name, errors in self.conditions.items()
            },
            "best_descriptor": self.best[0],
            "best_scale": self.best_scale,
            "good_scales": list(self.good_scales),
            "advice": self.advice,
            "failed": len(self.failures),
            "scales": list(SCALES),
            "label": self.label,
            "output": self.output,
            "objects": self.objects,
            "left_out": self.left_out,
            "from_empty_images": self.from_empty_images,
            "images": self.images,
            "failures": self.failures,
            "errors": self.errors.to_dict(),
        }

    def __repr__(self) -> str:
        def format_errors(errors: Any) -> str:
            return f"{100 * np.mean(errors):5.1f} +-{100 * compute_split_std(errors):4.1f}"

        curves = [
            (name, classifier)
            for name, classifiers in self.errors.by_scale.items()
            for classifier in classifiers
        ]
        counts = f"{self.objects:,} objects and as many negatives on {self.images:,} images"
        left_out = f" ({self.left_out:,} objects left out)" if self.left_out else ""
        lines = [
            f"{self.label}: {counts}{left_out}",
            "Equal error rate in %, with its standard deviation over the splits:",
            "scale"
            + "".join(
                f"{DISPLAY_NAMES[name]} {DISPLAY_NAMES[classifier]}".rjust(18)
                for name, classifier in curves
            ),
        ]
        for index, scale in enumerate(SCALES):
            cells = (format_errors(self.get_errors(*curve)[index]).rjust(18) for curve in curves)
            lines.append(f"{scale:5.2f}{''.join(cells)}")
        lines.append(f"With gentleBoost; A and B use {DISPLAY_NAMES[self.best[0]]}:")
        lines += [
            f"  {DISPLAY_NAMES[name]:22}{format_errors(errors)}"
            for name, errors in self.conditions.items()
        ]
        lines += [self.advice, f"Figures are in {self.output}"]
        if self.failures:
            lines.append(f"{len(self.failures):,} images failed:")
            shown_failures = list(self.failures.items())[:MAX_SHOWN_FAILURES]
            lines += [f"  {name!r}: {cause}" for name, cause in shown_failures]
        return "\n".join(lines)
