"""The cost of training, from files to model, through the command line.

python -m benchmarks.train [OPTION...]     (default: each preset)
"""

import sys
import tempfile

from benchmarks.common import DATA, measure_hog_unit, print_table
from benchmarks.processes import FASTPYR, measure_command

if __name__ == "__main__":
    inria = DATA / "inria" / "train"
    presets = [["--preset", preset] for preset in ("paper", "fast", "accurate")]
    rows = []
    for options in [sys.argv[1:]] if sys.argv[1:] else presets:
        with tempfile.TemporaryDirectory() as directory:
            command = [FASTPYR, "train", inria / "images", "--labels", inria / "labels.json"]
            command += ["--negatives", DATA / "voc2007" / "train" / "images", *options]
            wall, cpu, peak, _ = measure_command(
                *command, "-o", f"{directory}/model", with_workers=True
            )
        rows.append(
            [
                " ".join(options),
                f"{wall:.0f}",
                f"{cpu:.0f}",
                f"{cpu / measure_hog_unit():.0f}",
                f"{peak / 1e9:.2f}",
            ]
        )
    print_table(["options", "wall s", "CPU s", "HOG units", "GB"], rows)
