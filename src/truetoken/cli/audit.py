"""`truetoken audit`."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from truetoken.cli.flags import flag_groups, flags_of, service_flags
from truetoken.cli.local import open_session
from truetoken.config import EngineConfig
from truetoken.errors import TruetokenError

if TYPE_CHECKING:
    from truetoken.audit.client import Client
    from truetoken.audit.run import Finding

_HAS_FAULT, _CANNOT_AUDIT = 1, 2
_REPORT_VERSION = 1
_SETTINGS = ("revision", "tokenizer", "backend", "device", "trust_remote_code", "threads")


@flag_groups(engine=flags_of(*_SETTINGS))
def audit(
    url: Annotated[str, Argument(help="The server, with or without /v1.")],
    reference: Annotated[str, Option(help="The model that it should be serving.")],
    model: Annotated[
        str | None, Option(help="Its name there; by default the reference's, or the first listed.")
    ] = None,
    api_key: Annotated[
        str | None, Option(help="Sent to that server.", envvar="TRUETOKEN_AUDIT_API_KEY")
    ] = None,
    rate: Annotated[float, Option(help="The most requests a second.", min=0.01)] = 2,
    tolerance: Annotated[
        float, Option(help="The largest mean logprob error that counts as rounding.", min=0)
    ] = 0.15,
    json_file: Annotated[
        Path | None, Option("--json", help="Also write the findings to this file.", dir_okay=False)
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="For the reference: a Jinja file, or the template itself.")
    ] = None,
    *,
    engine: EngineConfig,
) -> None:
    """Check an OpenAI-compatible server against a model that runs here.

    Exits 1 if the server has a fault, and 2 if it cannot be audited.
    """
    from truetoken.audit import run
    from truetoken.audit.client import AuditError, Client
    from truetoken.audit.reference import Reference

    try:
        if json_file:
            json_file.open("a").close()  # a bad path should fail now
        with closing(Client(url, api_key=api_key, requests_per_s=rate)) as client:
            names = client.model_names()
            model = model or (reference if reference in names or not names else names[0])
            config, findings = service_flags(chat_template=chat_template), []
            # The probes are short, and a small cache is enough for them.
            engine = replace(engine, model=reference, max_cache_tokens=4096)
            with closing(open_session(engine, None, config)) as session:
                ours = Reference(session)
                print(f"Auditing {model!r} at {client.url}, against {reference}\n")
                for finding in run.audit(client, ours, model, tolerance):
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
        raise Exit(_CANNOT_AUDIT) from None
    raise Exit(_HAS_FAULT if counts["fault"] else 0)


def _show(finding: "Finding", client: "Client") -> None:
    status = "FAULT" if finding.status == "fault" else finding.status
    print(f"{status:<8}  {finding.route:<11}  {finding.check:<15}  {finding.summary}")
    for request in finding.requests:
        print(f"    {client.curl(request)}{' &' if finding.are_together else ''}")
    sys.stdout.flush()
