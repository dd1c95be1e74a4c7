"""The files of a TLS certificate and its key."""

from pathlib import Path
from typing import NamedTuple

from truetoken.errors import LoadError


class Tls(NamedTuple):
    keyfile: Path
    certfile: Path


def check_tls(tls: Tls) -> None:
    """Raises LoadError unless the files hold a certificate and its plain key."""
    import ssl

    for flag, path in (("--ssl-certfile", tls.certfile), ("--ssl-keyfile", tls.keyfile)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise LoadError(f"{flag}: cannot read {path}: {error.strerror}") from None

    def refuse_password() -> str:
        raise LoadError(f"--ssl-keyfile: {tls.keyfile} is encrypted; give the plain key")

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.certfile, tls.keyfile, refuse_password)
    except ssl.SSLError as error:
        reason = (error.reason or "").lower().replace("_", " ") or "one is missing or damaged"
        raise LoadError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {reason}"
        ) from None
