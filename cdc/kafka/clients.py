"""Makes Kafka clients with the settings that our guarantees rest on, and classifies their errors."""

import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from cdc.config.settings import KafkaSettings
from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.tls import CLIENT_REFUSED, aws_errors, no_aws_credentials

REQUEST_SECONDS = 10
MSK_TOKEN_REUSE_SECONDS = 30  # of a token's 15 minutes. Each signing may ask AWS for credentials.
_DEFAULT_MAX_MESSAGE_BYTES = 8 << 20
_DEFAULT_BATCH_BYTES = 1_000_000  # librdkafka's
_SESSION_MS = 6000  # how long a killed worker's partitions go unread
_HEARTBEAT_MS = 500
_HEARTBEATS_A_SECOND = 40  # of all an instance's views together, as far as their sessions allow

_COMMON = {
    "allow.auto.create.topics": False,  # a topic that the broker made would not be compacted
    "reconnect.backoff.max.ms": 1000,
    "socket.keepalive.enable": True,
    "log_level": 0,
}
_PRODUCER = {
    "compression.type": "lz4",
    # Every writer flushes, which ends the wait. librdkafka's thread spins while a partition has a request in flight
    # and records that have waited longer than this.
    "linger.ms": 100,
    "retry.backoff.ms": 2,  # each transaction first meets the last one still closing, and retries
    "queue.buffering.max.kbytes": 32 << 10,
}
_CONSUMER = {
    "session.timeout.ms": _SESSION_MS,
    "heartbeat.interval.ms": _HEARTBEAT_MS,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 8 << 10,
    "max.partition.fetch.bytes": 256 << 10,  # before decompression
}
_SHORT_QUEUE = {"queued.min.messages": 2000}  # a queued record takes far more memory than its size
_FIXED_FOR_PRODUCER = {"enable.idempotence": True, "acks": "all", "partitioner": "murmur2_random"}
_FIXED_FOR_CONSUMER = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "group.protocol": "classic",
    "partition.assignment.strategy": "range",
}
_FIXED = {*_FIXED_FOR_PRODUCER, *_FIXED_FOR_CONSUMER, "request.required.acks", "transactional.id", "group.id"}
_FOR_MSK = {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}

NO_ANSWER_CODES = {
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._ALL_BROKERS_DOWN,
}
ACL_REMEDY = "Give the client's principal the rights that docs/operations/security.md lists."
_BY_HAND = "Create the topic yourself, with cleanup.policy=compact. Give one with `._` in its name one partition."
_REMEDIES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: ACL_REMEDY,
    KafkaError.GROUP_AUTHORIZATION_FAILED: ACL_REMEDY,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: ACL_REMEDY,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: ACL_REMEDY,
    KafkaError.INVALID_SESSION_TIMEOUT: "Set session.timeout.ms under kafka.properties to a value the brokers allow.",
    KafkaError.POLICY_VIOLATION: _BY_HAND,
    KafkaError.INVALID_CONFIG: _BY_HAND,
    KafkaError.TOPIC_EXCEPTION: "Choose another name with `topic:`.",
}
# Failed logins that the next try can cure: librdkafka's own, such as a lost connection, and MSK's.
_TRANSIENT_LOGIN_FAILURES = (
    "Local: ",
    "Failed to acquire SASL",
    "OAuth token not set",
    "Too many connects",
    "Session too short",
    "Cannot change principals",
)


class Kafka:
    """Makes the clients of one pipeline's Kafka cluster, and turns their exceptions into our errors."""

    def __init__(self, settings: KafkaSettings, pipeline: str) -> None:
        self.settings = settings
        self.pipeline = pipeline
        self._properties = {name: value.get_secret_value() for name, value in settings.properties.items()}
        self._tokens = MskTokens(region) if (region := settings.aws_region) else None
        if self._tokens:
            self._properties |= _FOR_MSK
        self._connection_error: KafkaError | None = None
        self._connection_error_at = 0.0
        self._admin: AdminClient | None = None
        # A client that meets a broker in the middle of its start can stay silent for ever. So none outlives an outage.
        self.outages = 0
        if settings.properties:
            self._check_properties()
        self.max_message_bytes = int(self._properties.get("message.max.bytes", _DEFAULT_MAX_MESSAGE_BYTES))
        self.max_batch_bytes = int(self._properties.get("batch.size", _DEFAULT_BATCH_BYTES))  # for one partition

    @contextmanager
    def admin(self) -> Iterator[AdminClient]:
        """Take each answer inside the block: the client may be replaced, and its requests end with it."""
        with self.errors():
            if (client := self._admin) is None:
                client = self._admin = AdminClient(self._config({}, self._login()))
            yield client
            client.poll(0)  # or its reports of failed connections would pile up

    def producer(self, transactional_id: str | None = None, overrides: Mapping[str, Any] | None = None) -> Producer:
        fixed = _FIXED_FOR_PRODUCER | ({"transactional.id": transactional_id} if transactional_id else {})
        defaults = {**_PRODUCER, "message.max.bytes": self.max_message_bytes}
        with self.errors():
            return Producer(self._config(defaults, {**fixed, **self._login(), **(overrides or {})}))

    def consumer(
        self,
        group: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> Consumer:
        """Without a group, the caller assigns the consumer's partitions, and it commits nothing.

        The user's `kafka.properties` win over `defaults`, and not over `overrides`.
        """
        fixed = {**_FIXED_FOR_CONSUMER, "group.id": group or f"{self.pipeline}._"}
        defaults = {**_CONSUMER, **({} if group else _SHORT_QUEUE), **(defaults or {})}
        with self.errors():
            return Consumer(self._config(defaults, {**fixed, **self._login(), **(overrides or {})}))

    def heartbeat_among(self, members: int) -> dict[str, int]:
        """The setting for each of so many group members in one instance. They learn of a rebalance by a heartbeat."""
        chosen = self._properties.get("session.timeout.ms", "")
        session_ms = int(chosen) if chosen.isdecimal() else _SESSION_MS
        wanted_ms = min(1000 * members // _HEARTBEATS_A_SECOND, session_ms // 3)
        return {"heartbeat.interval.ms": max(_HEARTBEAT_MS, wanted_ms)}

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            raise self._classify(exception.args[0]) from None
        except SystemError as exception:
            # After a fatal error, such as being fenced, the library runs further callbacks with its exception pending.
            cause = exception.__cause__
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            if not isinstance(cause, KafkaException):
                raise
            raise self._classify(cause.args[0]) from None

    def _classify(self, error: KafkaError) -> CdcError:
        if error.code() not in NO_ANSWER_CODES:
            return fatal_error(error, self.settings) or TransientError(f"Kafka: {error.str()}")
        # A time-out hides its cause, which the client reports on the side.
        silent, self._admin = self._admin, None
        if silent is not None:
            silent.poll(0)
        self.outages += 1
        if self._connection_error and time.monotonic() - self._connection_error_at < 3 * REQUEST_SECONDS:
            error = self._connection_error  # an older one may be of a broker that has long since recovered
        self._connection_error = None
        return fatal_error(error, self.settings) or TransientError(
            f"Kafka at {self.settings.brokers} does not answer: {error.str()}",
            "Check that it is running, and that kafka.brokers names it.\n"
            "It may want another security.protocol or a client certificate, under kafka.properties.",
        )

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self.outages += 1
        else:
            self._connection_error, self._connection_error_at = error, time.monotonic()

    def _login(self) -> dict[str, Any]:
        if self._tokens is None:
            return {}
        self._tokens.token()  # a client would wait 10 s for its first, and hide why there is none
        return {"oauth_cb": self._tokens.token}

    def _config(self, defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
        ours = {"bootstrap.servers": self.settings.brokers, "client.id": self.pipeline, "error_cb": self._on_error}
        return {**_COMMON, **defaults, **ours, **self._properties, **fixed}

    def _check_properties(self) -> None:
        if fixed := _FIXED & self._properties.keys():
            raise ConfigError(f"'{min(fixed)}' cannot be set: the delivery guarantees depend on it.", "Remove it.")
        if brokers := {"bootstrap.servers", "metadata.broker.list"} & self._properties.keys():
            raise ConfigError(f"'{min(brokers)}' cannot be set here.", "Name the brokers in kafka.brokers.")
        secured = [name for name in self._properties if name.startswith(("sasl.", "ssl."))]
        if secured and "security.protocol" not in self._properties:
            raise ConfigError(
                f"'{min(secured)}' would not be used, and the connection would be plain.",
                "Set security.protocol too: SASL_SSL, SSL or SASL_PLAINTEXT.",
            )
        for name in ("message.max.bytes", "batch.size"):
            if not self._properties.get(name, "0").isdecimal():
                raise ConfigError(f"'{name}' is a number of bytes, with no unit.")
        # Some settings clash only in one kind of client, so each kind is made, with no broker to reach.
        offline = {"bootstrap.servers": ""}
        try:
            Producer(self._config(_PRODUCER, {**_FIXED_FOR_PRODUCER, **offline, "transactional.id": "trial"}))
            Consumer(self._config(_CONSUMER, {**_FIXED_FOR_CONSUMER, **offline, "group.id": "trial"})).close()
        except KafkaException as exception:
            raise ConfigError(exception.args[0].str(), "The keys here are librdkafka's settings.") from None
        except (TypeError, ValueError, AttributeError) as error:  # a key that takes a Python object
            raise ConfigError(str(error), "The keys here are librdkafka's settings.") from None


def result_unless(answer: Future[Any], *harmless: int) -> Any:
    """The result of an admin request, or None if it failed with one of these codes."""
    try:
        return answer.result()
    except KafkaException as exception:
        if exception.args[0].code() not in harmless:
            raise
        return None


def fatal_error(error: KafkaError, settings: KafkaSettings) -> FatalError | None:
    """Returns a `FatalError` with its remedy if no retry can cure this error, and otherwise None."""
    server, text = f"Kafka at {settings.brokers}", error.str()
    if remedy := _REMEDIES.get(error.code()):
        return FatalError(f"Kafka refused us: {text}", remedy)
    is_login = error.code() in (KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED)
    if is_login and not any(words in text for words in _TRANSIENT_LOGIN_FAILURES):
        if settings.aws_iam:
            remedy = "Check that kafka.brokers names the port for IAM, and that our role may kafka-cluster:Connect."
            return FatalError(f"{server} refused the login by IAM: {text}", remedy)
        what = "the user or password" if "invalid credentials" in text else f"the login: {text}"
        return FatalError(f"{server} refused {what}.", "Check the sasl.* settings under kafka.properties.")
    if "certificate verify failed" in text:
        return FatalError(
            f"{server} has a certificate that cannot be verified, or has a certificate for another host name.",
            "Name the authority that signed it in ssl.ca.location, under kafka.properties.\n"
            "It must not have expired, and must list the names in kafka.brokers and those that the brokers advertise.",
        )
    if alert := CLIENT_REFUSED.search(text):
        return FatalError(
            f"{server} wants a client certificate that it trusts: {alert[0]}.",
            "Give one in ssl.certificate.location and ssl.key.location, under kafka.properties.",
        )
    return None


class MskTokens:
    """Signs the tokens by which clients log in to Amazon MSK, with the process's AWS credentials."""

    def __init__(self, region: str) -> None:
        self._region = region
        self._lock = threading.Lock()
        self._last: tuple[str, float] | None = None
        self._signed_at = 0.0

    def token(self, _config: str | None = None) -> tuple[str, float]:
        """Returns a token and its expiry. Each client calls this from its own thread, before its token expires."""
        with self._lock:
            if self._last is None or time.monotonic() - self._signed_at > MSK_TOKEN_REUSE_SECONDS:
                self._last, self._signed_at = self._sign(), time.monotonic()
            return self._last

    def _sign(self) -> tuple[str, float]:
        with aws_errors():
            from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token

            try:
                token, expires_ms = generate_auth_token(self._region)
            except (AttributeError, ValueError):  # how the signer fails with no credentials, and with empty ones
                raise no_aws_credentials() from None
        return token, expires_ms / 1000
