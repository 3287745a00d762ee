"""Redirects, passwords and signatures over HTTP."""

import logging

import pytest

from support import web
from tokenmill import StorageError, storage


def test_a_password_goes_only_to_its_own_server(site):
    with web.Files() as other:
        other.files["/b"], site.redirects["/a"] = b"b", f"{other.url}/b"
        assert storage.read(site.url.replace("//", "//me:s3cret@") + "/a") == b"b"
        sent = [{name.lower() for name in server.requests[0][2]} for server in (site, other)]
    assert ["authorization" in names for names in sent] == [True, False]


@pytest.mark.parametrize(
    ("target", "message"), [("/a", "redirects more than 10 times"), ("file:///a", "not an HTTP")]
)
def test_a_redirect_that_leads_nowhere_is_named(site, target, message):
    site.redirects["/a"] = target
    with pytest.raises(StorageError, match=message):
        storage.read(f"{site.url}/a")


def test_a_signature_reaches_no_log(site, caplog):
    site.files["/a"] = b"a"
    with caplog.at_level(logging.DEBUG):
        assert storage.read(f"{site.url}/a?signature=s3cret") == b"a"
    assert caplog.records
    assert "s3cret" not in caplog.text
