import pytest
from prefect import get_client

from tokenmill.deployments import embedded


@pytest.fixture
def api(prefect_url):
    """A client of the embedded server, which is also the configured one during the test."""
    with embedded.prefect_api(), get_client(sync_client=True) as client:
        yield client
