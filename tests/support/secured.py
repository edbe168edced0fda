"""Servers that take only TLS and a login. Their certificates are for 127.0.0.1, so `localhost` is a wrong name."""

import base64
import hashlib
import secrets
import shutil
import socket
import subprocess
from functools import cached_property
from pathlib import Path

import redis
import trustme
from confluent_kafka import KafkaException
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization
from elasticsearch import ApiError, TransportError
from elasticsearch import Elasticsearch as SearchClient
from redis.backoff import NoBackoff
from redis.retry import Retry

from cdc import packages
from cdc.dev.servers import LOOPBACK, Elasticsearch, KafkaBroker, Postgres, Redis
from tests.support.waiting import eventually

ADMIN_PASSWORD = "only-for-the-tests"


class Authority:
    """Its own certificate is the file `ca`."""

    def __init__(self, directory, name="ca"):
        self._issuer = trustme.CA(organization_name=name)
        self._directory = directory
        self.ca = directory / f"{name}.pem"
        self._issuer.cert_pem.write_to_path(self.ca)

    def issue(self, name):
        """A certificate and its key, as text. The key is in PKCS #8, the only form that Java reads."""
        issued = self._issuer.issue_cert(name, common_name=name)
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return issued.cert_chain_pems[0].bytes().decode(), key.decode()

    def client(self, name):
        """The `tls` keys for a client certificate."""
        files = {part: self._directory / f"{self.ca.stem}-{name}.{part}" for part in ("certificate", "key")}
        for path, text in zip(files.values(), self.issue(name), strict=True):
            path.write_text(text)
            path.chmod(0o600)
        return {part: str(path) for part, path in files.items()}

    def install(self, server, folder="."):
        """The paths of the authority, and of a new certificate and key for this server, where it can read them."""
        server.make_directory(server.directory)
        server.make_directory(server.directory / folder)
        texts = zip(("ca", "certificate", "key"), (self.ca.read_text(), *self.issue(LOOPBACK)), strict=True)
        paths = [server.write(f"{folder}/{name}.pem", text) for name, text in texts]
        paths[-1].chmod(0o600)
        return paths


class SecuredPostgres(Postgres):
    """The role `certified` logs in with its certificate alone."""

    def __init__(self, directory, authority, **options):
        super().__init__(directory, **options)
        ca, certificate, key = authority.install(self)
        rules = "hostssl all certified 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
        files = {"ssl_ca_file": ca, "ssl_cert_file": certificate, "ssl_key_file": key}
        self.settings |= {"ssl": "on", "hba_file": self.write("pg_hba.conf", rules), **files}


class SecuredKafka(KafkaBroker):
    """Enforces ACLs at `sasl_address`, and at `certificate_address`, where the principal is the certificate's name.

    `address` takes plain connections as a superuser, for the tests' own clients.
    """

    def __init__(self, directory, authority):
        super().__init__(directory)
        self._authority = authority
        self.sasl_address = f"{LOOPBACK}:{self.port('sasl')}"
        self.certificate_address = f"{LOOPBACK}:{self.port('certificate')}"
        ca, certificate, key = authority.install(self)
        listeners = {
            "PLAINTEXT": self.address,
            "SASL_SSL": self.sasl_address,
            "SSL": self.certificate_address,
            "CONTROLLER": f"{LOOPBACK}:{self.port('controller')}",
        }
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        self.settings = {
            "listeners": ",".join(f"{name}://{address}" for name, address in listeners.items()),
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL,CONTROLLER:PLAINTEXT",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.write("keystore.pem", key.read_text() + certificate.read_text()),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": ca,
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/",
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }

    @cached_property
    def admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def add_user(self, name, password, mechanism="SCRAM-SHA-512"):
        """Returns the `kafka.properties` with which it logs in at `sasl_address`."""
        method = ScramCredentialInfo(ScramMechanism[mechanism.replace("-", "_")], 4096)
        self.admin.alter_user_scram_credentials([UserScramCredentialUpsertion(name, method, password.encode())])[
            name
        ].result()

        def is_known():
            try:
                known = self.admin.describe_user_scram_credentials([name])[name].result()
            except KafkaException:
                return False
            return any(each.mechanism == method.mechanism for each in known.scram_credential_infos)

        eventually(is_known)
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self._authority.ca),
            "sasl.mechanism": mechanism,
            "sasl.username": name,
            "sasl.password": password,
        }

    def grant(self, user, resource, prefix, operations):
        """In Kafka's own spelling: `grant("headrace", "TransactionalId", "shop.", ["Write"])`."""

        def named(kinds, name):
            return next(kind for kind in kinds if kind.name.replace("_", "") == name.upper())

        where = (named(ResourceType, resource), prefix, ResourcePatternType.PREFIXED, f"User:{user}", "*")
        bindings = [AclBinding(*where, named(AclOperation, each), AclPermissionType.ALLOW) for each in operations]
        for answer in self.admin.create_acls(bindings).values():
            answer.result()


class SecuredElasticsearch(Elasticsearch):
    """It needs no client certificate, and refuses one that it does not trust."""

    def __init__(self, directory, authority):
        super().__init__(directory)
        self._authority = authority
        ca, certificate, key = authority.install(self, "config")
        self.settings = {
            "xpack.security.enabled": "true",
            "xpack.security.http.ssl.enabled": "true",
            "xpack.security.http.ssl.certificate": certificate,
            "xpack.security.http.ssl.key": key,
            "xpack.security.http.ssl.certificate_authorities": ca,
            "xpack.security.http.ssl.client_authentication": "optional",
        }
        # As elasticsearch-users would write it, which takes a JVM of its own.
        salt = secrets.token_bytes(32)
        digest = hashlib.pbkdf2_hmac("sha512", ADMIN_PASSWORD.encode(), salt, 10_000, 32)
        self.write("config/users", f"admin:{{PBKDF2}}10000${_base64(salt)}${_base64(digest)}\n")
        self.write("config/users_roles", "superuser:admin\n")

    @property
    def address(self):
        return f"https://{LOOPBACK}:{self.port()}"

    @cached_property
    def admin(self):
        login = ("admin", ADMIN_PASSWORD)
        return SearchClient(self.address, ca_certs=self._authority.ca, basic_auth=login, request_timeout=60)

    def prepare(self):
        home = self.directory / "home"  # a copy, since the plugin must be inside it
        if not home.exists():
            shutil.copytree(packages.elasticsearch(), home)
            _add_analysis_plugin(home)
        return self.configure(home, [], {})

    def answers(self):
        try:
            socket.create_connection((LOOPBACK, self.port()), timeout=5).close()  # the client logs each failure
            return bool(self.admin.cluster.health(wait_for_status="yellow", timeout="1s"))
        except (OSError, ApiError, TransportError):
            return False


class SecuredRedis(Redis):
    """`lines` are more of its configuration. It needs no client certificate, and refuses one that it does not trust."""

    def __init__(self, directory, authority, lines=()):
        super().__init__(directory)
        self._authority = authority
        ca, certificate, key = authority.install(self)
        own = f"""
            bind {LOOPBACK}
            port 0
            tls-port {self.port()}
            tls-ca-cert-file {ca}
            tls-cert-file {certificate}
            tls-key-file {key}
            tls-auth-clients optional
            tls-replication yes
            requirepass {ADMIN_PASSWORD}
        """
        self._file = self.write("redis.conf", "\n".join([own, *lines, ""]))

    @property
    def address(self):
        return f"rediss://{LOOPBACK}:{self.port()}/0"

    @cached_property
    def admin(self):
        return self.client()

    def client(self, db=0):
        options = {"db": db, "ssl": True, "ssl_ca_certs": str(self._authority.ca), "retry": Retry(NoBackoff(), 1)}
        return redis.Redis(LOOPBACK, self.port(), password=ADMIN_PASSWORD, decode_responses=True, **options)

    def prepare(self):
        return [packages.redis() / "bin" / "redis-server", self._file, *self.options]

    def answers(self):
        try:
            return self.admin.ping()
        except redis.ConnectionError:
            return False


class SecuredSentinel(SecuredRedis):
    name = "sentinel"
    options = ("--sentinel",)


def _add_analysis_plugin(home):
    source, classes, plugin = (
        Path(__file__).with_name("SecurityAnalysis.java"),
        home / "classes",
        home / "plugins" / "analysis",
    )
    javac = [packages.java_home() / "bin" / "javac", "-J-XX:TieredStopAtLevel=1", "-proc:none"]
    subprocess.run([*javac, "-cp", home / "lib" / "*", "-d", classes, source], check=True)
    Path(shutil.make_archive(plugin / "analysis", "zip", classes)).rename(plugin / "analysis.jar")
    descriptor = {
        "name": "analysis",
        "description": "What the security index needs",
        "version": 1,
        "classname": "headrace.SecurityAnalysis",
        "java.version": packages.JDK,
        "elasticsearch.version": packages.ELASTICSEARCH,
    }
    (plugin / "plugin-descriptor.properties").write_text(
        "".join(f"{key}={value}\n" for key, value in descriptor.items())
    )


def _base64(data):
    return base64.b64encode(data).decode()
