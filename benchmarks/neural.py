"""Speed and accuracy of the bundled models beside two small neural detectors, on one core.

python -m benchmarks.neural [speed] [accuracy] [kernels]

It needs `uv`, which runs `neural_peers.py` in an environment with ONNX Runtime.
"""

import csv
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fastpyr
from benchmarks.common import DATA, VGA, list_photos, print_table, time_functions
from fastpyr.core.boxes.geometry import set_box_aspect
from fastpyr.core.network.inference import run_network

MODELS = ["pedestrian-v2", "pedestrian", "pedestrian-fast-v2", "pedestrian-fast"]
PEERS = {
    "YOLOX-Nano": str(DATA / "models" / "neural" / "yolox_nano.onnx"),
    "FastestDet": str(DATA / "models" / "neural" / "fastestdet.onnx"),
}
PHOTOS = {"640x480": ("inria/test/images", VGA), "1920x1080": ("street-1080p", (1920, 1080))}
# The directory of the images, and the minimum height to search.
TEST_SETS = {
    "INRIA test": (DATA / "inria" / "test" / "images", None),
    "TUD-Campus": (DATA / "tud-campus" / "img1", None),
    "street": (DATA / "street" / "images", 50),
}
ASPECT = 0.41  # every detector's boxes and the labels are reshaped to it
REPEATS = 5


def call_peer(process, *request):
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def report_speed(call):
    columns = []
    for directory, size in PHOTOS.values():
        paths = [str(path) for path in list_photos(directory, size)]
        images = [fastpyr.read_image(path) for path in paths]
        functions = {name: fastpyr.load_model(name).detect for name in MODELS}
        seconds = {name: [] for name in [*MODELS, *PEERS]}
        for _ in range(REPEATS):
            for name, mean_seconds in time_functions(functions, images, repeats=1).items():
                seconds[name].append(mean_seconds)
            for name, model_path in PEERS.items():
                seconds[name].append(np.mean(call("time_detector", model_path, paths)))
        columns.append([f"{1000 * min(values):.1f}" for values in seconds.values()])
    rows = zip([*MODELS, *PEERS], *columns, strict=True)
    print_table(["ms per decoded photo", *PHOTOS], rows)


def detect_files(call, name, paths, min_height):
    """Return, for each image, rows of x, y, width, height and score."""
    if name in PEERS:
        results = call("detect_files", PEERS[name], [str(path) for path in paths])
        return [np.reshape(rows, (-1, 5)) for rows in results]
    model = fastpyr.load_model(name).configured(threshold="none", min_height=min_height)
    results = (model.detect(fastpyr.read_image(path)) for path in paths)
    return [np.column_stack([result.boxes, result.scores]) for result in results]


def measure_miss_rate(call, name, directory, min_height):
    paths = sorted(directory.glob("*.jpg"))
    results = detect_files(call, name, paths, min_height)
    with TemporaryDirectory() as temporary:
        table_path = Path(temporary, "detections.csv")
        with table_path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "x", "y", "width", "height", "score"])
            for path, rows in zip(paths, results, strict=True):
                rows[:, :4] = set_box_aspect(rows[:, :4], ASPECT)
                writer.writerows([path.name, *row] for row in rows.tolist())
        labels = directory.parent / "labels.json"
        return 100 * fastpyr.evaluate(table_path, labels, aspect=ASPECT).miss_rate


def report_accuracy(call):
    rows = (
        [name, *(f"{measure_miss_rate(call, name, *test):.1f}" for test in TEST_SETS.values())]
        for name in [*MODELS, *PEERS]
    )
    print_table(["log-average miss rate, %", *TEST_SETS], rows)


def report_kernels(call):
    network = fastpyr.load_model(MODELS[0]).rescorer.network
    # A layer has a ReLU if the next layer's input has zero point 0.
    has_relus = [layer.pad_value == 0 for layer in network.layers[1:]] + [False]
    layers = [
        {
            "shape": layer.weights.shape,
            "is_depthwise": layer.is_depthwise,
            "stride": layer.stride,
            "padding": layer.padding,
            "residual": layer.residual,
            "has_relu": has_relu,
        }
        for layer, has_relu in zip(network.layers, has_relus, strict=True)
    ]
    rows = []
    for batch_size in 1, 4, 16:
        shape = (batch_size, *network.shapes[0])
        crops = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        function = {"own": partial(run_network, network)}
        own = peer = np.inf
        for _ in range(REPEATS):
            own = min(own, time_functions(function, [crops], repeats=20)["own"] / batch_size)
            peer = min(peer, call("time_float_network", network.input_size, layers, batch_size))
        rows.append([batch_size, f"{1e6 * own:.0f}", f"{1e6 * peer:.0f}", f"{own / peer:.2f}"])
    print_table(["crops per call", "µs per crop", "ONNX Runtime, float32", "ratio"], rows)


if __name__ == "__main__":
    reports = {"speed": report_speed, "accuracy": report_accuracy, "kernels": report_kernels}
    command = ["uv", "run", "--quiet", "--script", Path(__file__).with_name("neural_peers.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer_process:
        for report_name in sys.argv[1:] or reports:
            reports[report_name](partial(call_peer, peer_process))
