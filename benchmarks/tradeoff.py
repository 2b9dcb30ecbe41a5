"""Miss rate against speed, for the bundled models and the toolbox's.

python -m benchmarks.tradeoff PLOT.png
"""

import sys
from tempfile import TemporaryDirectory

import fastpyr
from benchmarks.common import (
    ACF_INRIA,
    DATA,
    LDCF_INRIA,
    detect_with_opencv_hog,
    load_photos,
    print_table,
    time_functions,
)
from fastpyr.flows.plotting.figures import create_figure, save_figure

TESTS = {"INRIA test": ("inria/test", "images"), "TUD-Campus": ("tud-campus", "img1")}


def measure_miss_rate(model, directory, images):
    with TemporaryDirectory() as output:
        fastpyr.detect(DATA / directory / images, output, model=model, threshold="none")
        return 100 * fastpyr.evaluate(output, DATA / directory / "labels.json").miss_rate


def plot_tradeoff(speeds, rates):
    figure, panels = create_figure(1, len(rates), (4.5, 3.4), sharex=True)
    for axes, (test, by_model) in zip(panels, rates.items(), strict=True):
        for name, rate in by_model.items():
            axes.plot(speeds[name], rate, "o", label=name)
        axes.set(title=test, xlabel="speed, in multiples of OpenCV's HOG")
        axes.set(xlim=(0, 1.1 * max(speeds.values())), ylim=(0, 1.1 * max(by_model.values())))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("log-average miss rate, %")
    panels[0].legend(loc="lower right")
    return figure


if __name__ == "__main__":
    names = "pedestrian", "pedestrian-fast", "pedestrian-fast-v2"
    models = {name: fastpyr.load_model(name) for name in names}
    for name, path in ("AcfInria", ACF_INRIA), ("LdcfInria", LDCF_INRIA):
        models[name] = fastpyr.load_model(path, 0.01)
    functions = {name: model.detect for name, model in models.items()}
    seconds = time_functions({"HOG": detect_with_opencv_hog} | functions, load_photos(count=24))
    speeds = {name: seconds["HOG"] / seconds[name] for name in models}
    rates = {
        test: {name: measure_miss_rate(model, *test_paths) for name, model in models.items()}
        for test, test_paths in TESTS.items()
    }
    rows = [
        [
            name,
            f"{speed:.1f}",
            *(f"{rates_by_model[name]:.2f}" for rates_by_model in rates.values()),
        ]
        for name, speed in speeds.items()
    ]
    print_table(["model", "x HOG", *rates], rows)
    save_figure(plot_tradeoff(speeds, rates), sys.argv[1])
