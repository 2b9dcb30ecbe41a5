"""HTTP sources: identity includes the query, and no record includes a secret."""

import pytest

from fastpyr.errors import InputError
from fastpyr.flows.engine.launch import run_job
from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.storage.io import retries
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.sources.reading import read_images
from tests.helpers.jobs import encode_value, make_job, raise_stop_error, read_values, run_pixel_job
from tests.helpers.servers import serve_http
from tests.helpers.sources import read_result_table, write_tar


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    monkeypatch.setattr(retries, "HTTP_RETRY_TIMEOUT_SECONDS", 0.0)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def write_manifest(tmp_path):
    def write_urls(urls):
        (tmp_path / "list.txt").write_text("\n".join(urls))
        return tmp_path / "list.txt"

    return write_urls


def get_image_by_id(request):
    return encode_value(int(request.path.partition("id=")[2].partition("&")[0] or 0))


def read_recorded_value(output, name):
    (image,) = read_images(resolve_recorded_images(output, [name]).values())
    return str(image) if isinstance(image, ImageError) else image[0, 0, 0]


def test_urls_that_differ_in_their_query_keep_their_names(output, write_manifest):
    with serve_http(get_image_by_id) as base_url:

        def run_with_ids(*ids, **options):
            urls = [f"{base_url}/a.bmp?id={image_id}" for image_id in ids]
            return run_pixel_job(write_manifest(urls), output, **options)

        run_with_ids(1, 2)
        first_values = read_values(output)
        assert sorted(first_values.values()) == [1, 2]
        assert {name: read_recorded_value(output, name) for name in first_values} == first_values
        summary = run_with_ids(3, 2)
        assert (summary.processed, summary.missing) == (1, 1)
        assert first_values.items() < read_values(output).items()
        assert "no longer in" in read_recorded_value(output, f"{base_url}/a.bmp")
        run_with_ids(3, 2, prune=True)
        assert sorted(read_values(output).values()) == [2, 3]


def test_resume_uses_renewed_signatures_and_stores_none(output, write_manifest, caplog):
    secrets = ["first-secret"]

    def get_signed_image(request):
        return get_image_by_id(request) if request.path.endswith(secrets[-1]) else 403

    with serve_http(get_signed_image) as base_url:
        login_url = base_url.replace("://", "://user:login-secret@")

        def write_signed_manifest():
            query = f"X-Amz-Signature={secrets[-1]}"
            return write_manifest(f"{login_url}/{n}.bmp?id={n}&{query}" for n in range(4))

        job = make_job(output, lambda name: name.endswith("2.bmp") and raise_stop_error())
        with pytest.raises(InputError, match="stop here"):
            run_job(job, write_signed_manifest(), shard_size=2, workers=1)
        secrets.append("second-secret")
        summary = run_pixel_job(write_signed_manifest(), output)
        assert read_values(output) == {f"{base_url}/{n}.bmp": n for n in range(4)}
        assert read_recorded_value(output, f"{base_url}/3.bmp") == 3
    records = "".join(path.read_text() for path in output.rglob("*.json"))
    assert (
        "-secret"
        not in records + read_result_table(output, "images").to_csv() + str(summary) + caplog.text
    )


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_changed_validator_is_processed_again(output, write_manifest, header):
    headers = {header: "1"}
    with serve_http(lambda request: encode_value(int(headers[header])), headers=headers) as url:
        manifest = write_manifest([f"{url}/a.bmp"])
        run_pixel_job(manifest, output)
        assert run_pixel_job(manifest, output).processed == 0
        headers[header] = "2"
        assert "changed" in read_recorded_value(output, f"{url}/a.bmp")
        assert run_pixel_job(manifest, output).processed == 1
    assert read_values(output) == {f"{url}/a.bmp": 2}


@pytest.mark.parametrize(("status", "remaining_count"), [(503, 2), (403, 2), (404, 1)])
def test_prune_removes_only_archives_known_to_be_gone(
    output, write_manifest, tmp_path, status, remaining_count
):
    archive = write_tar(tmp_path / "a.tar", {"a.bmp": encode_value(5)}).read_bytes()
    responses = {"/0.tar": archive, "/1.tar": archive}
    with serve_http(lambda request: responses[request.path]) as base_url:
        manifest = write_manifest(base_url + path for path in responses)
        run_pixel_job(manifest, output)
        responses["/1.tar"] = status
        summary = run_pixel_job(manifest, output)
        assert (summary.images, summary.missing, summary.failed) == (2, 1, 0)
        run_pixel_job(manifest, output, prune=True)
    assert list(read_values(output).values()).count(5) == remaining_count


@pytest.mark.parametrize("headers", [{}, {"Accept-Ranges": "none"}])
def test_large_tar_is_read_whole_from_server_without_ranges(output, tmp_path, client, headers):
    members = {"a.bmp": encode_value(1), "padding.bin": bytes(9 << 20), "b.bmp": encode_value(2)}
    content = write_tar(tmp_path / "all.tar", members).read_bytes()
    with serve_http(lambda request: content, has_ranges=False, headers=headers) as base_url:
        run_pixel_job(f"{base_url}/all.tar", output, client=client)
    assert read_values(output) == {"a.bmp": 1, "b.bmp": 2}
