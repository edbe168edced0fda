"""The `tls:` of a connector or sink, and what to tell of a failed handshake or of missing AWS credentials."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from cdc.errors import FatalError, TransientError
from cdc.settings import Settings, invalid

# Every client here is built on OpenSSL, and passes on its words. Python and libpq compare the name themselves.
_WRONG_NAME = re.compile(r"(?:hostname|IP address) mismatch|does not match host name|doesn't match", re.IGNORECASE)
_UNVERIFIED = re.compile(r"certificate verify failed(?:: ([\w -]+))?")
CLIENT_REFUSED = re.compile(r"alert (?:unknown ca|bad certificate|certificate (?:required|unknown|expired|revoked))")
_NO_TLS = re.compile(r"wrong version number|packet length too long|does not support SSL")
_AWS_REMEDY = "Give this machine or container an IAM role, or set AWS_PROFILE or AWS_ACCESS_KEY_ID."


def _path_text(value: object) -> object:
    if isinstance(value, str) and re.search(r"-----BEGIN|[\n\0]", value):  # no message may show a key
        raise invalid("expected the path of a PEM file, not what the file holds.")
    return value


def _readable(path: Path, info: ValidationInfo) -> Path:
    found: Path = (info.context or {}).get("folder", Path.cwd()) / path
    try:
        if found.is_file():
            found.open("rb").close()
            return found
    except OSError as error:
        raise invalid(f"cannot read this file: {error.strerror}.") from None
    raise invalid("there is no such file. A relative path starts at the pipeline file's folder.")


_PemFile = Annotated[Path, BeforeValidator(_path_text), AfterValidator(_readable)]


def _refuse_passphrase() -> NoReturn:
    """Without this, OpenSSL would ask on the terminal."""
    raise invalid("this key is encrypted. Decrypt it: openssl pkey -in ENCRYPTED -out PLAIN", "key")


class TlsSettings(Settings):
    """The `tls:` key. The server's certificate and name are always verified."""

    model_config = ConfigDict(title="TLS")

    ca: _PemFile | None = Field(
        None,
        description="A PEM file of the authorities to trust, in place of the system's. For Redis, the system's are "
        "trusted as well.",
    )
    certificate: _PemFile | None = Field(
        None, description="A PEM file with a client certificate, for a server that asks for one."
    )
    key: _PemFile | None = Field(
        None,
        description="Its private key, not encrypted, if that is not inside `certificate`. For Postgres, others must "
        "not be able to read the file.",
    )

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.key and not self.certificate:
            raise invalid("a key needs its `certificate`.", "key")
        self._load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        return self

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.ca:
            context.load_default_certs()
        self._load_into(context)
        return context

    def _load_into(self, context: ssl.SSLContext) -> None:
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise invalid("expected certificates in PEM. To convert DER: openssl x509 -inform der", "ca") from None
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, _refuse_passphrase)
        except ssl.SSLError:
            raise invalid("expected a certificate in PEM, and its own key here or in `key`.", "certificate") from None


def tls_refusal(server: str, cause: str) -> FatalError | None:
    """Returns an error if `cause` is a TLS failure that no retry can cure, and otherwise None."""
    if _WRONG_NAME.search(cause):
        return FatalError(
            f"{server} has a certificate for another host name.",
            "Connect by a name that the certificate lists, or have this one added to it.",
        )
    if unverified := _UNVERIFIED.search(cause):
        detail = f": {unverified[1].strip()}" if unverified[1] else ""
        return FatalError(
            f"{server} has a certificate that cannot be verified{detail}.",
            "Name the authority that signed it in `tls.ca`, and check that it has not expired.",
        )
    if alert := CLIENT_REFUSED.search(cause):
        return FatalError(
            f"{server} wants a client certificate that it trusts: {alert[0]}.",
            "Give one in `tls.certificate` and `tls.key`.",
        )
    if _NO_TLS.search(cause):
        return FatalError(f"{server} does not speak TLS.", "Check the port in `url`, or turn TLS on in the server.")
    return None


def no_aws_credentials() -> TransientError:
    """It is retried, since botocore also finds none when a machine's metadata service is slow to answer."""
    return TransientError("`aws_iam` is set, and no AWS credentials were found.", _AWS_REMEDY)


@contextmanager
def aws_errors() -> Iterator[None]:
    """Wrap the import and the use of AWS's libraries in this. They are an optional extra."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:  # a machine's own credentials can be briefly unavailable
            raise TransientError(f"Cannot get AWS credentials: {error}", _AWS_REMEDY) from None
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `aws` extra: pip install '.[aws]' in a clone."
        raise FatalError(f"`aws_iam` needs the package {error.name}.", remedy) from None
