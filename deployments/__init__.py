"""The deployments, and the Prefect servers that tokenmill starts: an embedded one, and `serve`."""

import secrets

# Prefect's telemetry is on unless it is told otherwise.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def new_password() -> str:
    """Returns USER:PASSWORD, which is the form of Prefect's auth string."""
    return f"tokenmill:{secrets.token_hex(24)}"
