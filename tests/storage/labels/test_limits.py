"""Label files past a limit of size or nesting are refused under a cap on memory and CPU time."""

import json
import subprocess
import sys

DEPTH = 200_000
MAX_EXTRA_BYTES = 512 << 20
MAX_CPU_SECONDS = 20
SCRIPT = f"""
import resource, sys
import psutil
from fastpyr.errors import InputError
from fastpyr.storage.labels.read import read_labels

read_labels(sys.argv[1])  # Arrow reserves its address space at its first read
max_bytes = psutil.Process().memory_info().vms + {MAX_EXTRA_BYTES}
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, ({MAX_CPU_SECONDS}, {MAX_CPU_SECONDS}))
for path in sys.argv[2:]:
    try:
        print(read_labels(path).match_images({{"a.jpg": (100, 100)}}))
    except InputError as error:
        print(error)
"""
NESTED_LIST = "[" * DEPTH + "]" * DEPTH
ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))
ALIASES = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]\n" for level in range(12))


def format_coco(name="a.jpg", **annotation):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": name}],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [{"image_id": 1, "category_id": 1} | annotation],
        }
    )


CASES = {
    "nested.json": (f'{{"images": [], "annotations": {NESTED_LIST}}}', "nested too deeply"),
    "nested.yaml": (f"names: {NESTED_LIST}", "nested too deeply"),
    "aliases.yaml": (f"a0: &a0 [x]\n{ALIASES}names: *a12", "wrong type"),
    "nested.xml": (
        f"<annotation>{'<object>' * DEPTH}{'</object>' * DEPTH}</annotation>",
        "<name> is missing",
    ),
    "entities.xml": (
        f'<!DOCTYPE annotation [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e12;</annotation>',
        "declares XML entities",
    ),
    "frames.xml": (
        "<annotations><meta><job><size>9000000000</size></job></meta></annotations>",
        "at most 2,000,000 frames",
    ),
    "gt.txt": ("1,1,5,5,9,9\n9000000000,1,5,5,9,9", "from 1 to 2,000,000"),
    "name.json": (format_coco("d/" * DEPTH + "a.jpg", bbox=[1, 1, 9, 9]), "4,096 characters"),
    "mask.json": (format_coco(segmentation={"size": [9, 9], "counts": "o" * 10**7}), "64 bits"),
    "row.csv": ("image,x,y,w,h\n" + "a" * 20_000_000 + ",1,1,9,9\n", "row.csv"),
}


def test_oversized_labels_are_rejected_within_resource_limits(tmp_path):
    (tmp_path / "valid.csv").write_text("image,x,y,w,h\na,1,1,9,9")
    for name, (content, _) in CASES.items():
        (tmp_path / name).write_text(content)
    command = [sys.executable, "-c", SCRIPT, "valid.csv", *CASES]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    for message, (name, (_, cause)) in zip(output.splitlines(), CASES.items(), strict=True):
        assert message.startswith(str(tmp_path / name)) and cause in message
