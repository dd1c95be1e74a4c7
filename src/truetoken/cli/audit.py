"""`truetoken audit`."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from truetoken.cli.flags import Only
from truetoken.cli.local import quiet_loading
from truetoken.config import MODEL_FLAGS, EngineConfig, ServiceConfig
from truetoken.errors import TruetokenError
from truetoken.settings import REQUIRED, Topic, flag

if TYPE_CHECKING:
    from truetoken.audit.client import AuditClient
    from truetoken.audit.run import Finding

_HAS_FAULT, _CANNOT_AUDIT = 1, 2
_REPORT_VERSION = 1
_SETTINGS = (
    "revision",
    "tokenizer",
    "download_dir",
    "backend",
    "device",
    "trust_remote_code",
    "threads",
)


@dataclass(frozen=True, kw_only=True)
class AuditFlags:
    url: str = flag(REQUIRED, Topic.COMMAND, "The server, with or without /v1.", is_positional=True)
    reference: str = flag(
        REQUIRED, Topic.COMMAND, "The model that it should be serving.", metavar="MODEL"
    )
    name: str | None = flag(
        None,
        Topic.COMMAND,
        "The model's name there; by default the reference's, or the first listed.",
        *MODEL_FLAGS,
    )
    api_key: str | None = flag(
        None, Topic.COMMAND, "Sent to that server.", variable="TRUETOKEN_AUDIT_API_KEY"
    )
    rate: float = flag(2, Topic.COMMAND, "The most requests a second.", low=0.01)
    tolerance: float = flag(
        0.15, Topic.COMMAND, "The largest mean logprob error that counts as rounding.", low=0
    )
    json_file: Path | None = flag(None, Topic.COMMAND, "Also write the findings here.", "--json")


def audit(
    flags: AuditFlags,
    engine: Annotated[EngineConfig, Only(*_SETTINGS)],
    config: Annotated[ServiceConfig, Only("chat_template", "chat_template_date")],
) -> None:
    """Check an OpenAI-compatible server against a model that runs here.

    Exits 1 if the server has a fault, and 2 if it cannot be audited.
    """
    from truetoken.audit import run
    from truetoken.audit.client import AuditClient, AuditError
    from truetoken.audit.reference import Reference

    reference, json_file = flags.reference, flags.json_file
    try:
        if json_file:
            json_file.open("a").close()  # a bad path should fail now
        with closing(
            AuditClient(flags.url, api_key=flags.api_key, requests_per_s=flags.rate)
        ) as client:
            names = client.model_names()
            model = flags.name or (reference if reference in names or not names else names[0])
            findings = []
            # The probes are short, and a small cache is enough for them.
            engine = replace(engine, model=reference, max_cache_tokens=4096)
            with quiet_loading():
                ours = Reference(engine, config)
            with closing(ours):
                print(f"Auditing {model!r} at {client.url}, against {reference}\n")
                for finding in run.run_audit(client, ours, model, flags.tolerance):
                    findings.append(finding)
                    _show(finding, client)
        counts = Counter(finding.status for finding in findings)
        totals = {
            "passed": counts["pass"],
            "faults": counts["fault"],
            "untested": counts["untested"],
        }
        listed = ", ".join(f"{name}: {count}" for name, count in totals.items())
        print(f"\n{listed.capitalize()}; in {client.num_requests} requests")
        if json_file:
            report = {
                "version": _REPORT_VERSION,
                "url": client.url,
                "model": model,
                "reference": reference,
                "reference_fingerprint": ours.card.fingerprint,
                **totals,
                "findings": [finding.as_json(client) for finding in findings],
            }
            json_file.write_text(json.dumps(report, indent=2) + "\n")
        if not (counts["pass"] or counts["fault"]):
            raise AuditError("the server offers nothing that could be tested; see --model")
    except (TruetokenError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_CANNOT_AUDIT)
    sys.exit(_HAS_FAULT if counts["fault"] else 0)


def _show(finding: "Finding", client: "AuditClient") -> None:
    status = "FAULT" if finding.status == "fault" else finding.status
    print(f"{status:<8}  {finding.route:<11}  {finding.check:<15}  {finding.summary}")
    for request in finding.requests:
        print(f"    {client.curl(request)}{' &' if finding.are_together else ''}")
    sys.stdout.flush()
