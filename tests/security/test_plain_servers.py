"""Security settings that meet a server which has none."""

import json

from cdc.monitor.check import check


def findings(rig, **keys):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    rig.configure(["items"], search={"items": {"from": "items"}}, **keys)
    document = json.loads(rig.file.read_text())
    document["sinks"]["search"] |= keys
    rig.file.write_text(json.dumps(document))
    return check(rig.pipeline())


def test_tls_never_falls_back_to_a_plain_connection(rig):
    rig.environment["ELASTICSEARCH_URL"] = rig.addresses["ELASTICSEARCH_URL"].replace("http", "https")
    told = {finding.at[1]: finding.problem for finding in findings(rig, tls={})}
    assert told.keys() == {"store", "search"}
    assert all(problem.endswith("does not speak TLS.") for problem in told.values())


def test_search_server_that_ignores_the_login_lacks_no_privilege(rig):
    rig.environment["ELASTICSEARCH_URL"] = rig.addresses["ELASTICSEARCH_URL"].replace("//", "//me:p%40ss@")
    assert findings(rig) == []
