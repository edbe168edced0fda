"""Ways to log in, right and wrong. Each is tried on all four servers at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from confluent_kafka.admin import NewTopic

from cdc.dev.servers import LOOPBACK
from cdc.errors import CdcError, TransientError
from cdc.operations.check import check
from tests.security import manual
from tests.security.relay import cutting_relay
from tests.security.site import MARK, PASSWORD, parts
from tests.support.secured import Authority
from tests.support.waiting import eventually


def refusals(site, document):
    """What `cdc check` says, by the name of the server's entry in the file."""
    findings = check(site.write(document))
    told = {"kafka" if each.at[0] == "kafka" else each.at[1]: str(each) for each in findings}
    site.assert_no_secret("".join(told.values()))
    assert len(told) == len(findings)
    return told


def assert_told(told, **expected):
    assert told.keys() == expected.keys()
    for name, words in expected.items():
        assert words in told[name]


def assert_all_four_tell(told, words):
    assert_told(told, kafka=words, store=words, search=words, cache=words)


def as_search_user(site, search, password):
    site.search.admin.security.put_role(name="headrace", **manual.search_role())
    site.search.admin.security.put_user(username="headrace", password=PASSWORD, roles=["headrace"])
    del search["api_key"]
    search |= {"url": search["url"].replace("//", "//headrace@"), "password": password}


def with_certificates(site, files):
    document = site.document()
    kafka, store, search, cache = parts(document)
    document["kafka"] = {
        "brokers": site.kafka.certificate_address,
        "properties": {
            "security.protocol": "SSL",
            "ssl.ca.location": kafka["ssl.ca.location"],
            **{f"ssl.{part}.location": path for part, path in files.items()},
        },
    }
    for each in (store, search, cache):
        each["tls"] |= files
    store |= {"url": store["url"].replace("headrace@", "certified@"), "password": None}
    return document


def wrong_authority_is_refused(site):
    kafka, *others = parts(document := site.document())
    kafka["ssl.ca.location"] = stranger = Authority(site.folder, "stranger").ca.name
    for each in others:
        each["tls"]["ca"] = stranger
    assert_all_four_tell(refusals(site, document), "has a certificate that cannot be verified")


def private_authority_is_not_trusted_unasked(site):
    kafka, store, search, cache = parts(document := site.document())
    del kafka["ssl.ca.location"], store["tls"]["ca"], search["tls"], cache["tls"]
    assert_all_four_tell(refusals(site, document), "has a certificate that cannot be verified")


def wrong_host_name_is_refused(site):
    assert_all_four_tell(refusals(site, site.document("localhost")), "has a certificate for another host name")


def wrong_password_is_refused(site):
    kafka, store, search, cache = parts(document := site.document())
    kafka["sasl.password"] = store["password"] = cache["password"] = f"{MARK}-wrong"
    as_search_user(site, search, f"{MARK}-wrong")
    site.write(document)
    assert site.cdc("run", status=1).count("refused the user or password") == 4


def plain_connection_is_refused(site):
    kafka, store, search, cache = parts(document := site.document())
    kafka["security.protocol"] = "SASL_PLAINTEXT"
    store |= {"url": f"{store['url']}?sslmode=disable", "tls": None}
    search |= {"url": search["url"].replace("https", "http"), "tls": None}
    cache |= {"url": cache["url"].replace("rediss", "redis"), "tls": None}
    told = refusals(site, document)
    assert_told(told, kafka="security.protocol", store="no encryption", search="https://", cache="rediss://")


def client_certificate_is_taken(site):
    site.sql("CREATE ROLE certified LOGIN REPLICATION IN ROLE headrace")
    for grant in manual.kafka_grants():
        site.kafka.grant("certified", *grant)
    assert check(site.write(with_certificates(site, site.authority.client("certified")))) == []


def client_certificate_of_another_authority_is_refused(site):
    told = refusals(site, with_certificates(site, Authority(site.folder, "stranger").client("certified")))
    assert told.pop("store")  # by TLS or by Postgres, whichever we hear first
    assert_told(told, **dict.fromkeys(("kafka", "search", "cache"), "client certificate"))


def other_logins_are_taken(site):
    kafka, _, search, _ = parts(document := site.document())
    site.kafka.add_user("headrace", PASSWORD, "SCRAM-SHA-256")
    kafka["sasl.mechanism"] = "SCRAM-SHA-256"
    key = site.api_key(manual.search_role())
    search["api_key"] = f"{key['id']}:{key['api_key']}"
    assert check(site.write(document)) == []
    as_search_user(site, search, "${REDIS_PASSWORD}")
    assert site.write(document).sinks["search"].check() == []


def invalidated_api_key_is_refused(site):
    _, _, search, _ = parts(document := site.document())
    key = site.api_key(manual.search_role())
    search["api_key"] = key["encoded"]
    site.search.admin.security.invalidate_api_key(ids=[key["id"]])
    [finding] = site.write(document).sinks["search"].check()
    assert finding.problem == f"Elasticsearch at {LOOPBACK}:{site.search.port()} refused the API key."


def missing_privileges_are_told(site):
    _, _, search, cache = parts(document := site.document())
    site.cache.admin.execute_command("ACL", "SETUSER", "powerless", "on", f">{PASSWORD}")
    role = {"indices": [{"names": ["products*"], "privileges": ["manage"]}]}
    search["api_key"] = site.api_key(role)["encoded"]
    search["views"]["products"]["pipeline"] = "nothing"
    cache["url"] = cache["url"].replace("headrace@", "powerless@")
    lacking = "read, write on products; read, write on products-cdc-*; read_pipeline on the cluster"
    assert_told(refusals(site, document), search=lacking, cache="docs/operations/security.md")


def each_missing_right_in_kafka_is_told_once(site):
    """Each right is granted in turn, and nothing is left in Kafka."""
    kafka, *_ = parts(document := site.document())
    site.kafka.add_user("learner", PASSWORD)
    kafka["sasl.username"] = "learner"
    pipeline, topic, admin = site.write(document), "shop.store._checkpoint", site.kafka.admin

    def after(resource, operations, *expected):
        def is_told():
            told = [each.problem for each in check(pipeline)]
            return len(told) == len(expected) and all(map(str.__contains__, told, expected))

        site.kafka.grant("learner", resource, "shop." if operations else "other.", operations or ["Read"])
        eventually(is_told, 30)

    groups, transactions = "Read on the groups that start with `shop.`", "Write on the transactional ids"
    after("Topic", [], "every right on the topic shop.", groups, transactions)
    after("Topic", ["DescribeConfigs", "Describe"], "Cannot create the topic shop.", groups, transactions)
    after("Topic", ["Create"], groups, transactions)
    after("Group", ["Describe"], groups, transactions)
    after("Group", ["Read"], "Read on the topic shop._definitions", transactions)
    after("Topic", ["Read"], transactions)
    after("TransactionalId", ["Describe"], transactions)
    after("TransactionalId", ["Write"])
    assert not [name for name in admin.list_topics(timeout=30).topics if "shop" in name]
    assert not admin.list_consumer_groups(request_timeout=30).result().valid
    admin.create_topics([NewTopic(topic, 1, config={"cleanup.policy": "compact"})])[topic].result()
    after("Topic", [], f"Write on the topic {topic}")
    after("Topic", ["Write"])


def private_key_that_others_can_read_is_told(site):
    files = site.authority.client("certified")
    Path(files["key"]).chmod(0o644)
    [finding] = site.write(with_certificates(site, files)).connectors["store"].check(set(), set()).findings
    assert "chmod 600" in finding.remedy


def connection_that_is_cut_during_a_login_is_no_refusal(site):
    """Or the restart of a broker would stop the pipeline for good."""

    def outcome(kafka):
        try:
            with kafka.admin() as admin:
                admin.describe_cluster(request_timeout=5).result()
        except CdcError as error:
            return error
        return None

    with ExitStack() as stack:
        clients = []
        for turns in range(1, 8):
            document = site.document()
            document["kafka"]["brokers"] = stack.enter_context(cutting_relay(site.kafka.port("sasl"), turns))
            clients.append(site.write(document).kafka)
        errors = list(filter(None, stack.enter_context(ThreadPoolExecutor(len(clients))).map(outcome, clients)))
    assert any("SASL" in error.problem for error in errors)
    assert {type(error) for error in errors} == {TransientError}


def opensearch_sink_verifies_and_logs_in(site):
    """OpenSearch comes without its security plugin. Elasticsearch names itself only to those who have logged in."""

    def problem(host=LOOPBACK, **keys):
        _, _, search, _ = parts(document := site.document(host))
        as_search_user(site, search, "${REDIS_PASSWORD}")
        search |= {"type": "opensearch", **keys}
        [finding] = site.write(document).sinks["search"].check()
        return finding.problem

    assert "is not OpenSearch" in problem()
    assert "cannot be verified" in problem(tls={"ca": Authority(site.folder, "stranger").ca.name})
    assert "another host name" in problem("localhost")
    assert "refused the user or password" in problem(password=MARK)


CASES = [
    wrong_authority_is_refused,
    private_authority_is_not_trusted_unasked,
    wrong_host_name_is_refused,
    wrong_password_is_refused,
    plain_connection_is_refused,
    client_certificate_is_taken,
    client_certificate_of_another_authority_is_refused,
    other_logins_are_taken,
    invalidated_api_key_is_refused,
    missing_privileges_are_told,
    each_missing_right_in_kafka_is_told_once,
    private_key_that_others_can_read_is_told,
    connection_that_is_cut_during_a_login_is_no_refusal,
    opensearch_sink_verifies_and_logs_in,
]
