"""Says `kafka.properties`, which are librdkafka's, in the words of Java's client."""

from pathlib import Path

from cdc.config.settings import KafkaSettings
from cdc.errors import ConfigError

SECRET = {"sasl.jaas.config", "ssl.keystore.key", "ssl.key.password"}

_SECURITY = "org.apache.flink.kafka.shaded.org.apache.kafka.common.security"
_LOGINS = {
    "PLAIN": f"{_SECURITY}.plain.PlainLoginModule",
    "SCRAM-SHA-256": f"{_SECURITY}.scram.ScramLoginModule",
    "SCRAM-SHA-512": f"{_SECURITY}.scram.ScramLoginModule",
}
# Their text is handed over, since a cluster may not have the files.
_PEMS = {
    "ssl.ca": ("ssl.truststore.type", "ssl.truststore.certificates"),
    "ssl.certificate": ("ssl.keystore.type", "ssl.keystore.certificate.chain"),
    "ssl.key": ("ssl.keystore.type", "ssl.keystore.key"),
}


def java_properties(settings: KafkaSettings) -> dict[str, str]:
    given = {name: value.get_secret_value() for name, value in settings.properties.items()}
    protocol = given.get("security.protocol", "plaintext").upper()
    options = {"bootstrap.servers": settings.brokers}
    if protocol != "PLAINTEXT":
        options["security.protocol"] = protocol
    return options | (_sasl(given) if "SASL" in protocol else {}) | (_tls(given) if "SSL" in protocol else {})


def _sasl(given: dict[str, str]) -> dict[str, str]:
    mechanism = (given.get("sasl.mechanism") or given.get("sasl.mechanisms") or "GSSAPI").upper()
    if mechanism not in _LOGINS:
        raise ConfigError(f"A stream cannot log in to Kafka with {mechanism}.", f"Use one of {', '.join(_LOGINS)}.")
    user, password = (_jaas_text(given.get(f"sasl.{name}", "")) for name in ("username", "password"))
    login = f"{_LOGINS[mechanism]} required username={user} password={password};"
    return {"sasl.mechanism": mechanism, "sasl.jaas.config": login}


def _jaas_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'


def _tls(given: dict[str, str]) -> dict[str, str]:
    if "ssl.keystore.location" in given:
        raise ConfigError("A stream cannot use ssl.keystore.location.", "Give the certificate and its key as PEM.")
    options: dict[str, str] = {}
    for ours, (store, content) in _PEMS.items():
        path = given.get(f"{ours}.location")
        try:
            text = given.get(f"{ours}.pem") or (path and path != "probe" and Path(path).read_text("utf-8-sig"))
        except (OSError, UnicodeError):
            raise ConfigError(f"A stream cannot read {ours}.location.", "It must be one PEM file.") from None
        if text:
            options |= {store: "PEM", content: text}
    if "ssl.key.password" in given:
        options["ssl.key.password"] = given["ssl.key.password"]
    if given.get("ssl.endpoint.identification.algorithm", "").lower() == "none":
        options["ssl.endpoint.identification.algorithm"] = ""
    return options
