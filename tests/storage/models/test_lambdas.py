import json

import numpy as np
import pytest

from fastpyr import InputError
from fastpyr.core.channels.acf import AcfChannels
from fastpyr.storage.models.lambdas import read_lambdas

ACF = AcfChannels()
MEASUREMENT = {"lambdas": [0, 0.1, 0.2], "holds": True, "settings": ACF.to_dict()}
REPORT = {"format": "fastpyr-scaling", "version": 1, "types": {"acf": MEASUREMENT}}


@pytest.mark.parametrize(
    "source", ["0,0.1,0.2", " 0, .1, 2e-1", "0 0.1 0.2", "[0, 0.1, 0.2]", np.array([0, 0.1, 0.2])]
)
def test_numbers_are_parsed(source):
    assert read_lambdas(source, ACF) == (0, 0.1, 0.2)


def test_none_gives_the_default_lambdas():
    assert read_lambdas(None, ACF) == (0, 0.11, 0.11)


@pytest.mark.parametrize("source", ["0.1", 0.1, "0;0,1;0,2", "0,nan,1", "0,11,11", "", ["a"] * 3])
def test_invalid_numbers_are_rejected(source):
    with pytest.raises(InputError, match="lambda"):
        read_lambdas(source, ACF)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_report_is_read_in_any_shell_encoding(tmp_path, encoding):
    (tmp_path / "l.json").write_text(json.dumps(REPORT, indent=1), encoding, newline="\r\n")
    assert read_lambdas(tmp_path / "l.json", ACF) == (0, 0.1, 0.2)


def test_failed_fit_logs_a_warning(tmp_path, caplog):
    failed = REPORT | {"types": {"acf": MEASUREMENT | {"holds": False}}}
    (tmp_path / "scaling.json").write_text(json.dumps(failed))
    read_lambdas(tmp_path, ACF)
    assert "power law fails for acf" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(REPORT | {"version": 2}), "newer fastpyr"),
        (json.dumps(REPORT).replace("false", "true"), "other acf channels"),
        (json.dumps(REPORT)[:-9], "not the JSON"),
        ("[" * 100_000, "not the JSON"),
        (" " * (17 << 20), "over 16 MiB"),
    ],
    ids=range(5),
)
def test_invalid_report_is_rejected(tmp_path, text, message):
    (tmp_path / "l.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_lambdas(tmp_path / "l.json", ACF)
