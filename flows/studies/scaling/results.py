"""The data set that `scaling` returns, and its text and JSON report."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.core.imaging.halving import INTERPOLATIONS
from fastpyr.core.pyramid.power_law import SCALES_PER_OCTAVE, PowerLaw, round_lambdas
from fastpyr.flows.studies.scaling.measurements import WINDOW_SIDES, Sample, Subject
from fastpyr.storage.models.lambdas import FORMAT, VERSION

# Photos stay under 0.03, 0.25 and 0.3 with every built-in type; fine textures are far beyond.
MAX_FIT_ERROR = 0.05
MAX_LEVEL_BIAS = 0.3
MAX_STANDARD_DEVIATION = 0.4
MAX_LAMBDA_DIFFERENCE = 0.2  # from the default lambda; changes levels by 7%
MIN_RELIABLE_SAMPLES = 30


def get_group_lambdas(subject: Subject, law: PowerLaw) -> tuple[float, ...]:
    return round_lambdas(law.lambdas[-subject.channels.group_count :])


def build_subject_dataset(
    subject: Subject,
    law: PowerLaw,
    samples: Sequence[Sample],
    window_ratios: Float64Array,
    errors: Float64Array,
) -> xr.Dataset:
    """Build one subject's data set. Samples that the fit excluded are NaN.

    `window_ratios` and `errors` have an entry for each image.
    """

    def expand_to_all_samples(values: Array) -> Array:
        expanded = np.full((len(law.used_mask), *values.shape[1:]), np.nan, np.float32)
        expanded[law.used_mask] = values
        return expanded

    kept = [sample for sample, keep in zip(samples, law.used_mask, strict=True) if keep]
    full_scale_means = np.array([sample.response.means[0] for sample in kept])
    halved = np.array([sample.halved_means for sample in kept]) / full_scale_means[:, None]
    methods = np.concatenate([law.ratios[:, [SCALES_PER_OCTAVE]], halved], axis=1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of NaN alone
        window_mean, window_std = np.nanmean(window_ratios, 0), np.nanstd(window_ratios, 0, ddof=1)
        level_error, uncorrected, bias = np.nanmean(errors, axis=0)
    variables = {
        "lambda": ((), law.lambdas),
        "intercept": ((), law.intercepts),
        "fit_error": ((), law.error),
        "true_scale": (("scale",), np.tile(law.scales[:, None], len(subject.row_names))),
        "mu": (("scale",), law.mean),
        "sigma": (("scale",), law.std),
        "ratio": (("sample", "scale"), expand_to_all_samples(law.ratios)),
        "one_shot": (("sample",), expand_to_all_samples(law.per_image_lambdas)),
        # The paper's section 3 compares sums over an image, not means.
        "upsampled_ratio": (
            ("sample",),
            expand_to_all_samples(
                4 * np.array([sample.doubled_means for sample in kept]) / full_scale_means
            ),
        ),
        "downsampled_ratio": (
            ("sample",),
            expand_to_all_samples(law.ratios[:, SCALES_PER_OCTAVE] / 4),
        ),
        "interpolation_mu": (("interpolation",), methods.mean(axis=0)),
        "interpolation_sigma": (("interpolation",), methods.std(axis=0, ddof=1)),
        "window_mu": (("window",), window_mean),
        "window_sigma": (("window",), window_std),
        "level_error": (("level",), level_error),
        "uncorrected_level_error": (("level",), uncorrected),
        "level_bias": (("level",), bias),
    }
    dataset = xr.Dataset(
        {name: ((*dims, "channel"), values) for name, (dims, values) in variables.items()},
        {
            "channel": subject.row_names,
            "scale": np.exp2(-np.arange(len(law.scales)) / SCALES_PER_OCTAVE),
            "interpolation": ["area", *INTERPOLATIONS],
            "window": list(WINDOW_SIDES),
            "level": np.arange(1, SCALES_PER_OCTAVE),
        },
    ).transpose("channel", ...)
    holds = [not any(_find_violations(dataset.sel(channel=row))) for row in subject.row_names]
    return dataset.assign(holds=("channel", [all(holds), *holds[1:]]))


def _find_violations(row: xr.Dataset) -> Iterator[str]:
    """Yield a phrase for each way in which the power law fails for `row`."""
    scales = row["true_scale"].values[1:]
    mu = row["mu"].values[1:]
    law = scales ** -float(row["lambda"])
    fit_error = np.mean(abs(mu / (float(row["intercept"]) * law) - 1))
    if fit_error > MAX_FIT_ERROR:
        yield f"its mean lies {fit_error:.0%} off a straight line"
    # A pyramid applies lambda, without the intercept, over half an octave.
    level_bias = np.max(abs(law / np.maximum(mu, 1e-6) - 1)[: SCALES_PER_OCTAVE // 2])
    if level_bias > MAX_LEVEL_BIAS:
        yield f"approximated levels would be off by {level_bias:.0%} on average"
    deviation = float(row["sigma"].sel(scale=0.5))
    if deviation > MAX_STANDARD_DEVIATION:
        yield f"single images deviate by {deviation:.2f} at half scale"


def _summarize_row(row: xr.Dataset) -> dict[str, Any]:
    one_shot = row["one_shot"]
    half = row.sel(scale=0.5)
    metrics = {
        "lambda": row["lambda"],
        "lambda_error": one_shot.std(ddof=1) / np.sqrt(one_shot.count()),
        "intercept": row["intercept"],
        "fit_error": row["fit_error"],
        "mu_half": half["mu"],
        "sigma_half": half["sigma"],
        "one_shot_mean": one_shot.mean(),
        "one_shot_sigma": one_shot.std(ddof=1),
        "upsampled_ratio": row["upsampled_ratio"].mean(),
        "downsampled_ratio": row["downsampled_ratio"].mean(),
        "level_error": row["level_error"].mean(),
        "uncorrected_level_error": row["uncorrected_level_error"].mean(),
    }
    numbers = {name: round(float(value), 5) + 0.0 for name, value in metrics.items()}
    return {name: value if np.isfinite(value) else None for name, value in numbers.items()} | {
        "samples": int(one_shot.count()),
        "holds": bool(row["holds"]),
        "faults": list(_find_violations(row)),
    }


def attach_report(
    dataset: xr.Dataset, lambdas: Mapping[Subject, tuple[float, ...]], counts: Mapping[str, Any]
) -> xr.Dataset:
    """Store the JSON report as a string attribute, which every xarray format can keep."""
    types = {}
    for subject, fitted in lambdas.items():
        whole, *groups = (_summarize_row(dataset.sel(channel=row)) for row in subject.row_names)
        types[subject.row_names[0]] = whole | {
            "lambdas": fitted,
            "usual_lambdas": subject.channels.default_lambdas,
            "groups": dict(zip(subject.row_names[1:], groups, strict=True)),
            "cell": subject.cell,
            "settings": subject.channels.to_dict(),
        }
    single_type_metrics = next(iter(types.values())) if len(types) == 1 else {}
    report = {"format": FORMAT, "version": VERSION, **single_type_metrics, **counts}
    report |= {"holds": bool(dataset["holds"].all()), "types": types}
    return dataset.assign_attrs(report=json.dumps(report, indent=2))


@dataclass(frozen=True)
class ScalingReport:
    """The text and JSON that the command prints."""

    dataset: xr.Dataset

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.dataset.attrs["report"]))

    def __str__(self) -> str:
        report = self.to_dict()
        rows: dict[str, Any] = {}
        for name, metrics in report["types"].items():
            rows |= {name: metrics, **metrics["groups"]}
        titles = {
            "lambda": "lambda",
            "lambda_error": "+-",
            "intercept": "intercept",
            "fit_error": "fit error",
            "sigma_half": "sigma 1/2",
            "upsampled_ratio": "up 2x",
            "downsampled_ratio": "down 2x",
            "level_error": "level error",
        }
        table = pd.DataFrame(rows).T[list(titles)].astype(float).rename(columns=titles)
        lines = [format_sample_counts(report), table.to_string(float_format="{:z.3f}".format)]
        lines += [f"  {name!r}: {cause}" for name, cause in report["failures"].items()]
        if report["samples"] < MIN_RELIABLE_SAMPLES:
            lines.append("So few samples give a rough fit; add images, or sample with --window.")
        for name, metrics in report["types"].items():
            pairs = zip(metrics["lambdas"], metrics["usual_lambdas"], strict=False)
            if metrics["holds"] and any(
                abs(fitted - usual) > MAX_LAMBDA_DIFFERENCE for fitted, usual in pairs
            ):
                lines.append(f"The lambdas of {name} are unlike those of photos; pass --lambdas.")
        for name, metrics in rows.items():
            if metrics["faults"]:
                lines.append(f"The law does NOT hold for {name}: {'; '.join(metrics['faults'])}.")
        if report["holds"]:
            return "\n".join([*lines, "The power law holds for these images."])
        advice = "Fine or periodic textures break it; use --exact with these channels and images."
        return "\n".join([*lines, advice])


def format_sample_counts(counts: Mapping[str, Any]) -> str:
    reasons = {"flat": "near flat", "too_small": "too small", "failed": "unreadable"}
    exclusions = [f"{counts[name]:,} {reason}" for name, reason in reasons.items() if counts[name]]
    window = "{}x{} windows".format(*counts["window"][::-1]) if counts["window"] else "whole images"
    image_count_text = "1 image" if counts["images"] == 1 else f"{counts['images']:,} images"
    if counts["images"] < counts["listed"]:
        image_count_text += f" of {counts['listed']:,}"
    text = f"Samples: {counts['samples']:,} ({window}), from {image_count_text}"
    return f"{text}; left out: {', '.join(exclusions)}" if exclusions else text
