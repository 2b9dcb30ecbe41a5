"""A job's output equals a simple model of it after any history of edits, runs and kills."""

import os
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.results.detections import Results
from tests.helpers.jobs import encode_value, read_values, run_pixel_job
from tests.helpers.sources import write_directory, write_tar

SOURCES = st.sampled_from(["day1", "day2", "day1/sub"])
PATHS = st.sampled_from(
    ["day1/a.bmp", "day1/sub/a.bmp", "day1/day2/a.bmp", "day1/b.tar", "day2/a.bmp", "day2/b.tar"]
)
# These always exist, so that no source is empty.
ANCHOR_PATHS = ["day1/sub/anchor.bmp", "day2/anchor.bmp"]
FOREIGN_FILES = ["notes.txt", "detections/_notes.parquet", "640x480/photo.bmp", "_job/notes.json"]


class JobHistory(RuleBasedStateMachine):
    """Every image ever written has a distinct value, by which the model identifies its row."""

    def __init__(self):
        super().__init__()
        self.temporary_directory = TemporaryDirectory()
        self.root = Path(self.temporary_directory.name)
        self.output = self.root / "out"
        self.next_values = count(1)
        self.sources = []
        self.values = {}  # of the images in each existing or hidden file, by path
        self.hidden_paths = set()
        self.recorded_values = {}  # the model: the values in the output, by path
        self.recorded_names = {}  # of the first image of each file in the output
        self.foreign_files = {}

    def teardown(self):
        self.temporary_directory.cleanup()

    @initialize(source=SOURCES, paths=st.sets(PATHS, min_size=2))
    def run_first_job(self, source, paths):
        for path in [*ANCHOR_PATHS, *sorted(paths)]:
            self.write_file(path, keeps_mtime=False)
        self.sources = [source]
        self.run_job(prune=False, shard_size=2)
        write_directory(self.output, dict.fromkeys(FOREIGN_FILES, b"foreign"))
        self.foreign_files |= {self.output / name: b"foreign" for name in FOREIGN_FILES}

    def get_path(self, path):
        return self.root / ("hidden" if path in self.hidden_paths else "") / path

    @rule(path=PATHS, keeps_mtime=st.booleans())
    def write_file(self, path, keeps_mtime):
        file_path = self.get_path(path)
        file_path.parent.mkdir(parents=True, exist_ok=True)
        is_archive = path.endswith(".tar")
        values = [next(self.next_values) for _ in range(3 if is_archive else 1)]
        mtime = file_path.stat().st_mtime_ns if keeps_mtime and path in self.values else values[0]
        # A new inode makes the change visible within one tick of the file system's clock.
        new_path = self.root / "new"
        if is_archive:
            write_tar(new_path, {f"{n}.bmp": encode_value(v) for n, v in enumerate(values)})
        else:
            new_path.write_bytes(encode_value(values[0]))
        os.utime(new_path, ns=(mtime, mtime))
        new_path.replace(file_path)
        self.values[path] = values
        self.foreign_files[file_path] = file_path.read_bytes()

    @rule(path=PATHS)
    def hide_or_restore_file(self, path):
        if path in self.values:
            old_path = self.get_path(path)
            self.hidden_paths ^= {path}
            self.get_path(path).parent.mkdir(parents=True, exist_ok=True)
            old_path.rename(self.get_path(path))
            self.foreign_files[self.get_path(path)] = self.foreign_files.pop(old_path)

    @rule(source=SOURCES)
    def add_source(self, source):
        self.sources.insert(0, source)

    @precondition(lambda self: len(self.sources) > 1)
    @rule()
    def omit_source(self):
        self.sources.pop()

    def get_listed_values(self):
        prefixes = tuple(f"{source}/" for source in self.sources)
        return {
            path: values
            for path, values in self.values.items()
            if path.startswith(prefixes) and path not in self.hidden_paths
        }

    def call_job(self, **options):
        sources = [self.root / source for source in self.sources]
        return run_pixel_job(sources, self.output, workers=1, **options)

    @rule(prune=st.booleans(), shard_size=st.integers(1, 4), kills=st.lists(st.integers(0, 14)))
    def run_job(self, prune, shard_size, kills=()):
        for write_count in kills[:3]:
            self.run_until_killed(write_count, prune=prune, shard_size=shard_size)
        summary = self.call_job(prune=prune, shard_size=shard_size)

        listed = self.get_listed_values()
        changed = {path for path in listed if listed[path] != self.recorded_values.get(path)}
        self.recorded_values = listed if prune else self.recorded_values | listed
        missing = self.recorded_values.keys() - listed.keys()
        assert summary.missing == sum(len(self.recorded_values[path]) for path in missing)
        if not kills:
            assert summary.processed == sum(len(listed[path]) for path in changed)
        self.check_output(summary)

    def run_until_killed(self, write_count, **options):
        """Run the job with storage that fails for good after `write_count` writes."""
        write_bytes = files.write_bytes
        write_indices = count()
        lock = threading.Lock()

        def write_until_killed(url, data, **keywords):
            with lock:
                if "/runs/" not in url and next(write_indices) >= write_count:
                    raise InputError("killed")
                write_bytes(url, data, **keywords)

        with patch.object(files, "write_bytes", write_until_killed), suppress(InputError):
            self.call_job(**options)

    def check_output(self, summary):
        names_by_value = {value: name for name, value in read_values(self.output).items()}
        expected_values = [value for values in self.recorded_values.values() for value in values]
        assert sorted(names_by_value) == sorted(expected_values)
        assert summary.images == len(Results(self.output).read_images()) == len(expected_values)
        names = {path: names_by_value[values[0]] for path, values in self.recorded_values.items()}
        for path in names.keys() & self.recorded_names.keys():
            assert names[path] == self.recorded_names[path]
        self.recorded_names = names

    @rule()
    def overwrite_output(self):
        summary = self.call_job(overwrite=True)
        self.recorded_values = self.get_listed_values()
        self.recorded_names = {}
        self.check_output(summary)

    @invariant()
    def check_foreign_files(self):
        assert {path: path.read_bytes() for path in self.foreign_files} == self.foreign_files


TestJobHistory = JobHistory.TestCase
TestJobHistory.settings = settings(max_examples=20, stateful_step_count=20)
