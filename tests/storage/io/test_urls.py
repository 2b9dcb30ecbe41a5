"""Redaction and percent-encoding of URLs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpyr.errors import InputError
from fastpyr.storage.io.files import get_filesystem
from fastpyr.storage.io.urls import encode_http_url, redact_text, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:secret@host/a.jpg?sig=secret", "https://host/a.jpg"),
        ("https://host/a b.jpg?title=it's a b&token=secret", "https://host/a b.jpg"),
        ("HTTP://host/a.jpg#access_token=secret", "HTTP://host/a.jpg"),
        ("https://host?email=me@example.org&token=secret", "https://host"),
        ("https://me@example.org:se cret@host/a.jpg", "https://host/a.jpg"),
        ("https://me:se?c#r/e@t@host/a.jpg?x", "https://host/a.jpg"),
        ("s3://key:sec/ret@bucket/a@2x.jpg", "s3://bucket/a@2x.jpg"),
        ("s3://key:/secret@bucket/a.jpg", "s3://bucket/a.jpg"),
        ("s3://bucket/who?#1.jpg", "s3://bucket/who?#1.jpg"),
        ("http://host:80/a@2x.jpg", "http://host:80/a@2x.jpg"),
        ("http://[::1]:80/a@2x.jpg", "http://[::1]:80/a@2x.jpg"),
        ("http://127.0.0.1:80/me@example.org/a.jpg", "http://127.0.0.1:80/me@example.org/a.jpg"),
        ("http://host/me@example.org/a.jpg", "http://host/me@example.org/a.jpg"),
        ("http://host:80/@me/a.jpg?to=me@example.org/", "http://host:80/@me/a.jpg"),
        ("/photos/who?.jpg", "/photos/who?.jpg"),
    ],
)
def test_redact_removes_only_credentials(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize("password", ["p@ss/word", "123/x", "p@s?s#w", "1/a@b/c", "s/e@c/ret"])
@pytest.mark.parametrize("address", ["host.invalid", "host.invalid:81/a@2x.jpg"])
def test_ambiguous_password_is_redacted_and_rejected(password, address):
    url = f"http://me:{password}@{address}"
    assert redact_url(url) == f"http://{address}"
    assert redact_text(f"cannot read {url} today") == f"cannot read http://{address} today"
    with pytest.raises(InputError, match=f"^the host of the URL that ends in {address} is ambig"):
        get_filesystem(url)


@settings(derandomize=True, database=None, deadline=None)
@given(query=st.text(), delimiter=st.sampled_from("?#"))
def test_redact_removes_any_query_or_fragment(query, delimiter):
    assert redact_url(f"https://host:443/a.jpg{delimiter}{query}") == "https://host:443/a.jpg"


@pytest.mark.parametrize("suffix", ["?token=", "?title=it's a b&token=", '?q="x"&token=', "#"])
def test_redact_text_keeps_surrounding_message(suffix):
    message = f"cannot read https://me:secret@host/a.jpg{suffix}secret today"
    assert redact_text(message) == "cannot read https://host/a.jpg today"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://host/a b%20c.jpg?x=a b#top", "http://host/a%20b%20c.jpg?x=a%20b"),
        ("HTTP://host/café 100%.jpg", "http://host/caf%C3%A9%20100%25.jpg"),
        ("http://me:a/b@bücher.example:81/", "http://me:a%2Fb@xn--bcher-kva.example:81/"),
        ("http://host/a%2fb~/../c?sig=a%2Bb+c/=&k=[1]|%7e", None),
    ],
)
def test_encode_http_url_escapes_only_invalid_characters(url, expected):
    assert encode_http_url(url) == (expected or url)
    assert encode_http_url(encode_http_url(url)) == (expected or url)
