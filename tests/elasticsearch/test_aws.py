"""`aws_iam`, against a proxy that checks each signature as AWS's "Signature Version 4" describes."""

import hashlib
import hmac
import json
import os
import re
import sys
from urllib.parse import parse_qsl, quote

import pytest

from cdc import ConfigError
from tests.elasticsearch.looking import inspector_of, scanned
from tests.sinks.direct import Direct
from tests.sinks.proxy import search_proxy

KEY, SECRET, TOKEN, REGION = "dummy-key", "dummy-secret", "dummy-token", "eu-west-1"


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    given = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": TOKEN, "EC2_METADATA_DISABLED": "true"}
    for name, value in (given | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)


def as_amazon(request, body):
    if not (authorization := request.headers["authorization"]):
        return 403, {"Message": "User: anonymous is not authorized to perform: es:ESHttpGet"}
    signed = re.search("SignedHeaders=([^,]*)", authorization)[1]
    path, _, query = request.path.partition("?")
    canonical = [
        request.command,
        quote(path),
        "&".join(sorted(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in parse_qsl(query))),
        "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";")),
        signed,
        hashlib.sha256(body).hexdigest(),
    ]
    moment = request.headers["x-amz-date"]
    scope = [moment[:8], REGION, "es", "aws4_request"]
    text = ["AWS4-HMAC-SHA256", moment, "/".join(scope), hashlib.sha256("\n".join(canonical).encode()).hexdigest()]
    digest = f"AWS4{SECRET}".encode()
    for part in (*scope, "\n".join(text)):
        digest = hmac.digest(digest, part.encode(), "sha256")
    if authorization.endswith(f"Signature={digest.hex()}") and request.headers["x-amz-security-token"] == TOKEN:
        return None
    shown = "\n".join(canonical[3:])
    return 403, {"message": f"The request signature we calculated does not match. It should have been\n'{shown}'"}


def sink(rig, **keys):
    document = json.loads(rig.file.read_text())
    document["sinks"]["search"] |= keys
    rig.file.write_text(json.dumps(document))
    return rig.pipeline().sinks["search"]


def test_every_request_is_signed_and_a_refusal_is_explained(make_rig, monkeypatch):
    def refusal(aws_iam):
        [finding] = sink(rig, aws_iam=aws_iam).check()
        return str(finding)

    rig = make_rig(search="opensearch")
    with search_proxy(rig) as proxy:
        proxy.intercept = as_amazon
        items = Direct(rig, "search", create=False, routing="name", settings={"number_of_shards": 2})
        signing = sink(rig, aws_iam={"region": REGION})
        assert (signing.check(), signing.orphans()) == ([], [])
        items.view = signing.view("items")
        items.create()
        assert items.apply(items.put(1, id=1, name="é *"), items.delete(1, id=2)) == []
        assert list(scanned(inspector_of(items))) == ['["1","é *"]']
        items.view.destroy()

        assert re.search("(?s)anonymous is not authorized.*`aws_iam`", refusal(False))
        assert "does not match" in (told := refusal({"region": "us-east-1"})) and TOKEN not in told
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        assert "no AWS credentials" in refusal({"region": REGION})
        monkeypatch.setitem(sys.modules, "botocore.session", None)
        assert "`aws` extra" in refusal({"region": REGION})


def test_region_is_read_from_the_address_or_asked_for(offline_rig):
    offline_rig.configure(["items"], search={"items": {"from": "items"}})
    for host, region in [
        ("search-shop-abc.eu-west-1.es.amazonaws.com", "eu-west-1"),
        ("vpc-shop-abc.us-gov-west-1.es.amazonaws.com", "us-gov-west-1"),
        ("search-shop-abc.aos.ap-southeast-2.on.aws", "ap-southeast-2"),
    ]:
        assert sink(offline_rig, type="opensearch", url=f"https://{host}", aws_iam=True)._settings.aws_region == region
    for keys, reason in [
        ({"url": "https://search.example"}, "does not tell the region"),
        ({"url": "https://me:secret@search.example"}, "not both"),
        ({"type": "elasticsearch"}, "`type: opensearch`"),
    ]:
        with pytest.raises(ConfigError, match=f"aws_iam: .*{reason}"):
            sink(offline_rig, **keys)
