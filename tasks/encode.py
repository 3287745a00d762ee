"""The tasks of encode: one for each shard. A shard is validated while others are encoded."""

from prefect import task

from tokenmill.pipeline.build import Build
from tokenmill.stages.encode import EncodedShard, EncodeJob, EncodeResult, plan_encoding
from tokenmill.stages.shard import ShardPlan
from tokenmill.stages.tokenizer import BuildTokenizer
from tokenmill.stages.validate import ValidateJob, plan_validation
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs
from tokenmill.tasks.validate import validate_shard


@task(**JOB_OPTIONS)
def encode_shard(jobs: list[EncodeJob], store: Store) -> list[EncodeResult]:
    """Encodes the documents of one shard, and writes its tokens and its index."""
    return run_jobs(jobs, store)


def _validation_of(job: EncodeJob, result: EncodeResult) -> list[ValidateJob]:
    return plan_validation([EncodedShard(job, result)])


def encode(build: Build, plans: list[ShardPlan], tokenizer: BuildTokenizer) -> list[EncodedShard]:
    with build.runner.timed("encode"):
        jobs = plan_encoding(build.recipe, plans, tokenizer, build.runner.workers)
        build.runner.follow_with("encode", _validation_of, validate_shard)
        results = build.runner.map(jobs, encode_shard)
    for reason in filter(None, dict.fromkeys(result.fallback_reason for result in results)):
        build.warn(
            f"This tokenizer is encoded by `tokenizers`, many times slower, because {reason}."
        )
    return list(map(EncodedShard, jobs, results))
