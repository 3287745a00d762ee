"""The stand-in for AWS."""

import pytest

from support.aws import Aws


@pytest.fixture
def aws(s3, s3_server, monkeypatch):
    with Aws(s3_server.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
