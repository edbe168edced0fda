"""Secrets from files, and the keys for logins and TLS. No server is touched."""

import json
import os
import ssl
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from cdc.errors import ConfigError
from cdc.pipeline import load
from cdc.tls import TlsSettings
from tests.security.site import MARK, PASSWORD, parts


@pytest.fixture
def loaded(tmp_path):
    """The pipeline of a good file in `tmp_path`, with these keys added to its entries."""

    def load_with(environment=(), **additions):
        views = {"views": {"a": {"from": "a"}}}
        document = {
            "name": "shop",
            "kafka": {"brokers": "127.0.0.1:1", "properties": {}},
            "connectors": {"store": {"type": "postgres", "url": "postgresql://me@127.0.0.1:1/shop", "tables": ["a"]}},
            "sinks": {
                "search": {"type": "elasticsearch", "url": "https://me@127.0.0.1:1", **views},
                "cache": {"type": "redis", "url": "rediss://127.0.0.1:1", "views": {"a": {"from": "a", "key": "{id}"}}},
            },
        }
        for name, entry in zip(("kafka", "store", "search", "cache"), parts(document), strict=True):
            entry |= additions.get(name, {})
        (tmp_path / "shop.yaml").write_text(json.dumps(document, indent=1))
        return load(tmp_path / "shop.yaml", dict(environment))

    return load_with


@pytest.fixture
def refused(loaded):
    def message(**additions):
        with pytest.raises(ConfigError) as caught:
            loaded(**additions)
        assert MARK not in str(caught.value)
        return str(caught.value)

    return message


def password(pipeline):
    return pipeline.file.data["connectors"]["store"]["password"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\n\n"])
def test_secret_file_gives_its_text_however_it_was_saved(loaded, tmp_path, encoding, ending):
    (tmp_path / "secret").write_bytes(f" {PASSWORD} {ending}".encode(encoding))
    assert password(loaded(store={"password": "${file:secret}"})) == f" {PASSWORD} "


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${file:${FOLDER}/my secret}", "a\nb"),
        ("<${file: my secret}${file:link}>", "<a\nba\nb>"),
        ("$${file:link}", "${file:link}"),
        ("${file:-default}", "default"),
        ("${INDIRECT}", "${file:link}"),
    ],
)
def test_forms_of_a_reference_to_a_file(loaded, tmp_path, written, value):
    (tmp_path / "my secret").write_text("a\nb\n")
    (tmp_path / "link").symlink_to("my secret")
    environment = {"FOLDER": str(tmp_path), "INDIRECT": "${file:link}"}
    assert password(loaded(environment, store={"password": written})) == value


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("\r\n"), "is empty"),
        (lambda path: path.write_text(MARK * 10_000), "limit of 64 KB"),
        (lambda path: path.write_text(f"{MARK}é", "latin-1"), "not UTF-8"),
        (lambda path: path.write_text(f"{MARK}\0x"), "not UTF-8"),
    ],
)
def test_unusable_secret_file_is_refused(refused, tmp_path, make, problem):
    make(tmp_path / "secret")
    message = refused(store={"password": "${file:secret}"})
    assert "connectors.store.password: " in message
    assert problem in message


def test_files_count_towards_the_limit_on_text(refused, tmp_path):
    (tmp_path / "secret").write_text("x" * (64 << 10))
    assert "over 16 MB" in refused(store={"password": "${file:secret}" * 300})


@pytest.mark.parametrize(
    ("entry", "keys", "problem"),
    [
        ("store", {"password": "${file:}"}, "or ${file:PATH}"),
        ("store", {"password": "${file:a\0}"}, "cannot hold this character"),
        ("store", {"url": f"postgresql://me:{MARK}@db/shop", "password": MARK}, "password: `url` has a password too"),
        ("store", {"url": "postgresql://db/shop?sslmode=disable", "tls": {}}, "tls: `url` has sslmode=disable"),
        ("store", {"tls": {"ca": "missing.pem"}}, "tls.ca: there is no such file"),
        ("store", {"tls": {"ca": "shop.yaml"}}, "tls.ca: expected certificates in PEM"),
        ("store", {"tls": {"key": "shop.yaml"}}, "tls.key: a key needs its `certificate`"),
        ("store", {"tls": {"key": f"-----BEGIN {MARK}"}}, "tls.key: expected the path"),
        ("store", {"tls": {"verify": False}}, "tls.verify: unknown key"),
        ("kafka", {"ssl.key.location": f"-----BEGIN {MARK}"}, "ssl.key.location: expected the path"),
        ("kafka", {"security.protocol": "SSL", "ssl.ca.location": "missing.pem"}, "ssl.ca.location"),
        ("search", {"url": f"https://me:{MARK}@host", "password": MARK}, "password: `url` has a password too"),
        ("search", {"url": "https://host", "password": MARK}, "password: name its user"),
        ("search", {"api_key": MARK}, "api_key: give either"),
        ("search", {"url": "https://host", "api_key": f"{MARK}\r\nx: y"}, "api_key: expected the `encoded` value"),
        ("search", {"url": "http://host", "tls": {}}, "tls: this would not be used"),
        ("cache", {"url": f"redis://:{MARK}@host", "password": MARK}, "password: `url` has a password too"),
        ("cache", {"url": "redis://host", "tls": {}}, "tls: this would not be used"),
        ("kafka", {"sasl.password": MARK}, "'sasl.password' would not be used"),
        ("kafka", {"ssl.key.password": MARK}, "'ssl.key.password' would not be used"),
        ("cache", {"url": "rediss://host?ssl_cert_reqs=none", "tls": {}}, "tls: this always verifies"),
        ("cache", {"sentinel": {"hosts": "a"}}, "url: with `sentinel`, write the primary's name"),
        ("cache", {"sentinel": {"hosts": f"a,me:{MARK}@b"}}, "sentinel.hosts: expected host:port"),
        ("cache", {"sentinel": {"hosts": ["a:port"]}}, "sentinel.hosts: expected host:port"),
        ("cache", {"sentinel": {"hosts": "a", "user": "me"}}, "sentinel.user: a user needs a `password`"),
    ],
)
def test_mistake_in_a_login_is_refused_at_its_key(refused, entry, keys, problem):
    assert problem in refused(**{entry: keys})


def test_certificate_that_cannot_be_used_is_refused(refused, authority, tmp_path):
    files, other = authority.client("a"), authority.client("b")
    assert "and its own key" in refused(cache={"tls": files | {"key": other["key"]}})

    key = serialization.load_pem_private_key(Path(files["key"]).read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(MARK.encode())
    Path(files["key"]).write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    assert "tls.key: this key is encrypted" in refused(cache={"tls": files})

    (tmp_path / "ca.cer").write_bytes(ssl.PEM_cert_to_DER_cert(authority.ca.read_text()))
    assert "To convert DER" in refused(cache={"tls": {"ca": "ca.cer"}})


def test_authority_saved_on_windows_is_found_beside_the_file(loaded, authority):
    authority.ca.write_bytes(authority.ca.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    pipeline = loaded(kafka={"security.protocol": "SSL", "ssl.ca.location": "ca.pem"}, store={"tls": {"ca": "ca.pem"}})
    assert pipeline.kafka.settings.properties["ssl.ca.location"].get_secret_value() == str(authority.ca)
    assert len(TlsSettings(ca=authority.ca).context().get_ca_certs()) == 1
