import pytest

import fastpyr
from fastpyr.errors import InputError


def test_demo_writes_the_outputs_that_it_lists(tmp_path, client):
    result = fastpyr.demo(tmp_path / "demo", client=client)
    assert result.ap > 0.9
    assert len(list((tmp_path / "demo" / "pictures").glob("*.png"))) == 8
    assert (tmp_path / "demo" / "report.html").stat().st_size > 10_000
    assert (
        len(fastpyr.open_pyramids(tmp_path / "demo" / "pyramids.zarr")["scene000.jpg"].children) > 8
    )


def test_demo_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "model.npz").touch()
    with pytest.raises(InputError, match=r"already holds model\.npz"):
        fastpyr.demo(tmp_path)


@pytest.mark.parametrize(("output", "message"), [("", "empty path"), ("memory://demo", "local")])
def test_demo_rejects_an_invalid_output(tmp_path, monkeypatch, output, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        fastpyr.demo(output)
    assert not list(tmp_path.iterdir())
