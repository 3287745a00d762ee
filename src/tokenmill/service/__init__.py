"""Runs Prefect servers: an embedded one for a single build, and `serve` with its deployments."""

# Prefect's telemetry is on unless it is told otherwise.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
