FROM python:3.12.11-slim-bookworm

COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
COPY flows /source/flows
COPY tasks /source/tasks
COPY deployments /source/deployments
RUN pip install --no-cache-dir -c /source/constraints.txt '/source[dask,language,web]' \
    && rm -r /source \
    && useradd --create-home --uid 1000 tokenmill

USER tokenmill
WORKDIR /home/tokenmill
# A volume mounted here takes this folder's owner.
RUN mkdir .prefect
