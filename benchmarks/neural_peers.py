# /// script
# requires-python = "==3.14.*"
# dependencies = ["numpy", "onnx", "onnxruntime", "opencv-python-headless"]
# ///
"""The ONNX Runtime half of `benchmarks.neural`, which starts it. Everything uses one thread.

ONNX Runtime has no build for Python 3.15, so this script has its own environment. It answers each
line of JSON on its input, a function name and its arguments, with one line of JSON.
"""

import json
import sys
import time
from functools import cache

import cv2
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

MIN_SCORE = 0.01
NMS_IOU = 0.45
YOLOX_SIDE = 416
FASTESTDET_SIDE = 352

cv2.setNumThreads(1)


@cache
def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run_session(session, image):
    batch = np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)
    return session.run(None, {session.get_inputs()[0].name: batch})[0][0]


@cache
def build_yolox_grid():
    """Return the x, y and stride of each row of the output."""
    cells = [
        (x, y, stride)
        for stride in (8, 16, 32)
        for y in range(YOLOX_SIDE // stride)
        for x in range(YOLOX_SIDE // stride)
    ]
    return np.array(cells, np.float32)


def decode_yolox(session, bgr):
    scale = YOLOX_SIDE / max(bgr.shape[:2])
    resized = cv2.resize(bgr, (int(bgr.shape[1] * scale), int(bgr.shape[0] * scale)))
    padded = np.full((YOLOX_SIDE, YOLOX_SIDE, 3), 114, np.uint8)
    padded[: resized.shape[0], : resized.shape[1]] = resized
    rows = run_session(session, padded)
    grid = build_yolox_grid()
    strides = grid[:, 2:] / scale
    centers = (rows[:, :2] + grid[:, :2]) * strides
    return centers, np.exp(rows[:, 2:4]) * strides, rows[:, 4] * rows[:, 5]


def decode_fastestdet(session, bgr):
    resized = cv2.resize(bgr, (FASTESTDET_SIDE, FASTESTDET_SIDE))
    planes = run_session(session, resized * np.float32(1 / 255))
    side = planes.shape[1]
    rows = planes.reshape(len(planes), -1).T
    cells = np.indices((side, side))[::-1].reshape(2, -1).T
    image_size = np.array(bgr.shape[1::-1])
    centers = (np.tanh(rows[:, 1:3]) + cells) / side * image_size
    sizes = image_size / (1 + np.exp(-rows[:, 3:5]))
    return centers, sizes, rows[:, 0] ** 0.6 * rows[:, 5] ** 0.4


def detect_people(model_path, bgr, min_score):
    """Return rows of x, y, width, height and score."""
    decode = decode_yolox if "yolox" in model_path else decode_fastestdet
    centers, sizes, scores = decode(open_session(model_path), bgr)
    rows = np.column_stack([centers - sizes / 2, sizes, scores])[scores > min_score]
    return rows[list(cv2.dnn.NMSBoxes(rows[:, :4], rows[:, 4], 0, NMS_IOU))].tolist()


def detect_files(model_path, paths):
    return [detect_people(model_path, cv2.imread(path), MIN_SCORE) for path in paths]


def time_detector(model_path, paths):
    """Return the CPU seconds of each decoded photo, at a threshold for everyday use."""
    images = [cv2.imread(path) for path in paths]
    detect_people(model_path, images[0], 0.3)
    return [time_call(detect_people, model_path, image, 0.3) for image in images]


def time_float_network(input_size, layers, batch_size):
    """Return the CPU seconds per crop of a float32 network with these layers."""
    session = open_session(build_float_network(input_size, layers))
    inputs = {"tensor0": np.random.default_rng(0).random((batch_size, 3, *input_size), np.float32)}
    return min(time_call(session.run, None, inputs) for _ in range(20)) / batch_size


def build_float_network(input_size, layers):
    rng = np.random.default_rng(0)
    nodes = []
    constants = []
    for index, layer in enumerate(layers):
        outputs, rows, columns, inputs = layer["shape"]
        weights = rng.normal(0, (rows * columns * inputs) ** -0.5, (outputs, inputs, rows, columns))
        constants.append(numpy_helper.from_array(np.float32(weights), f"weights{index}"))
        constants.append(numpy_helper.from_array(np.zeros(outputs, np.float32), f"biases{index}"))
        options = {
            "group": outputs if layer["is_depthwise"] else 1,
            "strides": [layer["stride"]] * 2,
            "pads": [layer["padding"]] * 4,
        }
        operations = [("Conv", [f"weights{index}", f"biases{index}"], options)]
        if layer["residual"] is not None:
            operations.append(("Add", [f"tensor{layer['residual'] + 1}"], {}))
        if layer["has_relu"]:
            operations.append(("Relu", [], {}))
        source = f"tensor{index}"
        for step, (operator, operands, attributes) in enumerate(operations, 1):
            target = f"tensor{index + 1}" if step == len(operations) else f"{operator}{index}"
            nodes.append(helper.make_node(operator, [source, *operands], [target], **attributes))
            source = target
    graph = helper.make_graph(
        nodes,
        "rescorer",
        [helper.make_tensor_value_info("tensor0", TensorProto.FLOAT, ["batch", 3, *input_size])],
        [helper.make_tensor_value_info(source, TensorProto.FLOAT, None)],
        constants,
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def time_call(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


if __name__ == "__main__":
    handlers = detect_files, time_detector, time_float_network
    functions = {handler.__name__: handler for handler in handlers}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(functions[name](*arguments)), flush=True)
