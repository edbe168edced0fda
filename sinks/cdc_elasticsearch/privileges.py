"""Asks Elasticsearch which privileges we lack. Its listings would only leave out what we may not see."""

from cdc import Finding
from cdc_elasticsearch.client import Client, Refused
from cdc_elasticsearch.settings import ElasticsearchSettings

_ON_INDEXES = ["manage", "read", "write"]
_FOR_PIPELINES = "read_pipeline"
_CANNOT_TELL = (400, 403, 404, 405, 500)  # security is off, or a proxy stands in for it


def missing_privileges(client: Client, settings: ElasticsearchSettings) -> list[Finding]:
    names = {view: [settings.alias(view), f"{settings.alias(view)}-cdc-*"] for view in settings.views}
    question = {
        "cluster": [_FOR_PIPELINES],
        "index": [{"names": each, "privileges": _ON_INDEXES} for each in names.values()],
    }
    try:
        held = client.request("POST", "/_security/user/_has_privileges", question, expect=_CANNOT_TELL)
    except Refused:
        return []
    findings = []
    for view, own in names.items():
        lacking = {name: [each for each in _ON_INDEXES if not held["index"][name][each]] for name in own}
        if settings.views[view].pipeline and not held["cluster"][_FOR_PIPELINES]:
            lacking["the cluster"] = [_FOR_PIPELINES]
        if listed := "; ".join(f"{', '.join(each)} on {name}" for name, each in lacking.items() if each):
            problem = f"{client.server} does not grant us {listed}."
            findings.append(Finding(problem, "Grant what docs/security.md lists.", ("views", view)))
    return findings
