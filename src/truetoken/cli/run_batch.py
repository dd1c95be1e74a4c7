"""`truetoken run-batch`: OpenAI's batch files, answered by the server's own routes."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from truetoken.cli.flags import Only, settings_in
from truetoken.cli.local import JOB_CACHE_TOKENS, quiet_loading
from truetoken.cli.model_flags import ModelFlags, SharedEngineConfig
from truetoken.config import ClusterConfig, Limits, ServiceConfig
from truetoken.files.formats import Format, Records
from truetoken.files.jobs.columns import EncodingFlag
from truetoken.files.jobs.destination import OUTPUT_FLAGS, Destination, RestartFlags
from truetoken.files.jobs.run import FileJob, run_job
from truetoken.files.opening import open_input
from truetoken.files.reader import Notes, survey
from truetoken.files.requests import RequestRows
from truetoken.settings import REQUIRED, Topic, flag


class _Model(NamedTuple):
    fingerprint: str
    max_model_len: int


@dataclass(frozen=True, kw_only=True)
class BatchFlags(RestartFlags, EncodingFlag):
    input_file: str = flag(
        REQUIRED, Topic.FILES, "JSONL or Parquet; - is standard input.", "--input-file", "-i"
    )
    output_file: str = flag(
        REQUIRED, Topic.FILES, "A JSONL file to write; - is standard output.", *OUTPUT_FLAGS
    )


def run_batch(
    flags: BatchFlags,
    chosen: ModelFlags,
    engine: SharedEngineConfig,
    config: ServiceConfig,
    cluster: ClusterConfig,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    destination = Destination(flags.output_file, flags)
    engine = replace(engine, max_cache_tokens=JOB_CACHE_TOKENS)
    engines, configs = zip(*chosen.configs(engine, destination.dated(config)), strict=True)
    with ExitStack() as stack:
        source = stack.enter_context(
            open_input(flags.input_file, destination.name, encoding=flags.encoding)
        )
        # A request that is somewhat too large gets its own error, and does not stop the others.
        most_chars = max(source.max_line_chars, 4 * config.limits.max_body_bytes)
        source = replace(source, max_line_chars=most_chars)
        records = Records(source, Format.parquet if source.is_parquet else Format.jsonl, "body")
        rows = RequestRows(records)
        num_rows = survey(rows, records).num_rows
        destination.refuse_to_erase(source.digest, num_rows)
        with quiet_loading(is_orderly=cluster.has_replicas):
            from truetoken.cli.services import served_models
            from truetoken.cluster import load_models
            from truetoken.server.batch import BatchAnswerer
            from truetoken.server.monitoring.metrics import Metrics

            loaded = load_models(engines, cluster)
            for model in loaded:
                stack.callback(model.close)
        models, seed = served_models(loaded, configs, Metrics()), configs[0].seed or 0
        notes = stack.enter_context(closing(Notes(source)))
        batch = BatchAnswerer(models, seed, notes, cluster.replicas or 1)
        job = FileJob(
            source=source,
            rows=rows,
            num_rows=num_rows,
            models=[_Model(each.card.fingerprint, each.card.context_len) for each in models],
            settings={
                "the command": "run-batch",
                "--seed": seed,
                "--encoding": source.encoding,
                "--served-model-name": [service.model_names for service in models],
                **{s.name: vars(config.limits)[s.field.name] for s in settings_in(Limits, Only())},
                **destination.date_setting,
            },
            process=batch.answers,
            opening=batch.opening,
        )
        run_job(job, destination)
