"""The sink for Elasticsearch, and the checks of its server."""

from typing import ClassVar

from cdc import CdcError, Finding, Orphan, Sink, View
from cdc_elasticsearch import refusals
from cdc_elasticsearch.client import HttpRefusal, SearchClient
from cdc_elasticsearch.elastic import ElasticTransport
from cdc_elasticsearch.indexes import ViewIndexes, views_of
from cdc_elasticsearch.settings import ElasticsearchSettings
from cdc_elasticsearch.transport import SearchEndpoint, Transport
from cdc_elasticsearch.view import ElasticsearchView

# JOINED: Asks Elasticsearch which privileges we lack. Its listings would only leave out what we may not see.

_ON_INDEXES = ["manage", "read", "write"]
_FOR_PIPELINES = "read_pipeline"
_CANNOT_TELL = (400, 403, 404, 405, 500)  # security is off, or a proxy stands in for it


def missing_privileges(client: SearchClient, settings: ElasticsearchSettings) -> list[Finding]:
    names = {view: [settings.alias(view), f"{settings.alias(view)}-cdc-*"] for view in settings.views}
    question = {
        "cluster": [_FOR_PIPELINES],
        "index": [{"names": each, "privileges": _ON_INDEXES} for each in names.values()],
    }
    try:
        held = client.request("POST", "/_security/user/_has_privileges", question, expect=_CANNOT_TELL)
    except HttpRefusal:
        return []
    findings = []
    for view, own in names.items():
        lacking = {name: [each for each in _ON_INDEXES if not held["index"][name][each]] for name in own}
        if settings.views[view].pipeline and not held["cluster"][_FOR_PIPELINES]:
            lacking["the cluster"] = [_FOR_PIPELINES]
        if listed := "; ".join(f"{', '.join(each)} on {name}" for name, each in lacking.items() if each):
            problem = f"{client.server} does not grant us {listed}."
            findings.append(Finding(problem, "Grant what docs/operations/security.md lists.", ("views", view)))
    return findings


# JOINED: The `Sink` for Elasticsearch.


class ElasticsearchSink(Sink):
    Settings = ElasticsearchSettings
    transport: ClassVar[type[Transport]] = ElasticTransport

    def __init__(self, pipeline: str, name: str, settings: ElasticsearchSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._settings = settings
        self._address = SearchEndpoint.of(settings)
        self._client = SearchClient(self._address, self.transport)

    def check(self) -> list[Finding]:
        try:
            # Asks about a name of ours, which needs no right on the cluster as a whole.
            alias = self._settings.alias(next(iter(self._settings.views)))
            self._client.request("GET", f"/{alias}/_alias", ignore_unavailable="true")
            findings = refusals.foreseen(self._client, self._settings)
            if self._address.headers and self.transport is ElasticTransport:
                findings += missing_privileges(self._client, self._settings)
        except CdcError as error:
            return [Finding.of(error, ("url",))]
        return findings

    def view(self, name: str) -> View:
        settings = self._settings
        return ElasticsearchView(self._client, settings.alias(name), self._owner(name), settings.views[name])

    def orphans(self) -> list[Orphan]:
        named = {(self._owner(view), self._settings.alias(view)) for view in self._settings.views}
        return [
            Orphan(owner.removeprefix(self._owner("")), alias, tuple(topic_ids))
            for (owner, alias), topic_ids in sorted(views_of(self._client, self._owner("")).items())
            if (owner, alias) not in named
        ]

    def remove(self, orphan: Orphan) -> None:
        ViewIndexes(self._client, orphan.name, self._owner(orphan.view)).destroy()

    def _owner(self, view: str) -> str:
        return f"{self.pipeline}.{self.name}.{view}"
