"""The sink for Elasticsearch, and what `cdc check` asks of its server."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from cdc import CdcError, Finding, Orphan, Sink, View
from cdc_elasticsearch.client import ElasticsearchClient, HttpRefusal, SearchClient
from cdc_elasticsearch.embeddings.loading import SinkModels
from cdc_elasticsearch.indexes import ViewIndexes, data_stream_error, indexes_by_alias, serverless_error
from cdc_elasticsearch.mappings import META_KEY
from cdc_elasticsearch.settings import ElasticsearchSettings
from cdc_elasticsearch.view import ElasticsearchView

_INDEX_PRIVILEGES = ["manage", "read", "write"]
_PIPELINE_PRIVILEGE = "read_pipeline"
_BUILT_IN_TEMPLATES = {
    name: {"index_patterns": [f"{name}-*-*"], "data_stream": {}} for name in ("logs", "metrics", "synthetics")
}


class ElasticsearchSink(Sink):
    """A sink of `type: elasticsearch`."""

    Settings = ElasticsearchSettings
    client_class: ClassVar[type[SearchClient]] = ElasticsearchClient

    def __init__(self, pipeline: str, name: str, settings: ElasticsearchSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._settings = settings
        self._client = self.client_class(settings)
        vectors = (each for view in settings.views.values() for each in view.vectors.values())
        self._models = SinkModels(vectors, settings.folder)

    def check(self) -> list[Finding]:
        try:
            self._has_alias(next(iter(self._settings.views)))  # tests the connection, with no privilege on the cluster
            return [*self._refused_indexes(), *self._missing_privileges()]
        except CdcError as error:
            return [Finding.of(error, ("url",))]

    def view(self, name: str) -> View:
        alias, settings = self._settings.alias(name), self._settings.views[name]
        return ElasticsearchView(self._client, alias, self._owner(name), settings, self._models)

    def fingerprints(self, views: Collection[str]) -> Mapping[str, object]:
        aliases = {view: self._settings.alias(view) for view in views}
        found = indexes_by_alias(self._client, aliases.values())
        return {view: found[alias] for view, alias in aliases.items()}

    def orphans(self) -> list[Orphan]:
        wanted = ",".join(f"*.mappings._meta.{META_KEY}.{field}" for field in ("owner", "origin.topic_id"))
        listed = self._client.request("GET", "/*-cdc-*/_mapping", expand_wildcards="all", filter_path=wanted)
        topic_ids = defaultdict(list)  # by view and alias
        for name, description in sorted(listed.items()):
            meta, numbered = description["mappings"]["_meta"][META_KEY], re.fullmatch(r"(.+)-cdc-\d+", name)
            if numbered and meta["owner"].startswith(self._owner("")):
                topic_ids[meta["owner"].removeprefix(self._owner("")), numbered[1]].append(meta["origin"]["topic_id"])
        named = {(view, self._settings.alias(view)) for view in self._settings.views}
        return [Orphan(view, alias, tuple(topic_ids[view, alias])) for view, alias in sorted(topic_ids.keys() - named)]

    def remove(self, orphan: Orphan) -> None:
        ViewIndexes(self._client, orphan.name, self._owner(orphan.view)).destroy()

    def _owner(self, view: str) -> str:
        return f"{self.pipeline}.{self.name}.{view}"

    def _has_alias(self, view: str) -> bool:
        return bool(self._client.request("GET", f"/{self._settings.alias(view)}/_alias", ignore_unavailable="true"))

    def _refused_indexes(self) -> Iterator[Finding]:
        """The reasons for which the server would not create a view's index."""
        if (self._ask_cluster("/") or {}).get("version", {}).get("build_flavor") == "serverless":
            yield Finding.of(serverless_error(self._client), ("url",))
            return
        templates = self._index_templates()
        for view in self._settings.views:
            alias = self._settings.alias(view)
            matching = [name for name, template in templates.items() if _matches(template, f"{alias}-cdc-1")]
            chosen = max(matching, key=lambda name: templates[name].get("priority", 0), default=None)
            if chosen and "data_stream" in templates[chosen]:
                error = data_stream_error(self._client, f"{alias}-cdc-*", chosen)
                serves = self._has_alias(view)  # until its next rebuild
                yield Finding(error.problem, error.remedy, ("views", view), "warning" if serves else "error")

    def _index_templates(self) -> Mapping[str, Mapping[str, Any]]:
        wanted = ",".join(f"*.index_template.{key}" for key in ("index_patterns", "priority", "data_stream"))
        if (listed := self._ask_cluster("/_index_template", filter_path=f"*.name,{wanted}")) is None:
            return _BUILT_IN_TEMPLATES if self._client.product == "Elasticsearch" else {}
        return {each["name"]: each["index_template"] for each in listed.get("index_templates", [])}

    def _ask_cluster(self, path: str, **query: str) -> Any:
        """Returns None if the request is refused. It needs privileges on the whole cluster, which we do not require."""
        with suppress(HttpRefusal):
            return self._client.request("GET", path, None, (400, 401, 403, 404, 405), **query)

    def _missing_privileges(self) -> Iterator[Finding]:
        """Asks outright, since Elasticsearch's listings only leave out what we may not see."""
        settings = self._settings
        if not settings.login_headers or self._client.product != "Elasticsearch":
            return
        names = {view: [settings.alias(view), f"{settings.alias(view)}-cdc-*"] for view in settings.views}
        indexes = [{"names": each, "privileges": _INDEX_PRIVILEGES} for each in names.values()]
        question = {"cluster": [_PIPELINE_PRIVILEGE], "index": indexes}
        try:
            held = self._client.request("POST", "/_security/user/_has_privileges", question, (400, 403, 404, 405, 500))
        except HttpRefusal:  # security is off, or a proxy stands in for it
            return
        for view, own in names.items():
            lacking = {name: [each for each in _INDEX_PRIVILEGES if not held["index"][name][each]] for name in own}
            if settings.views[view].pipeline and not held["cluster"][_PIPELINE_PRIVILEGE]:
                lacking["the cluster"] = [_PIPELINE_PRIVILEGE]
            if listed := "; ".join(f"{', '.join(each)} on {name}" for name, each in lacking.items() if each):
                problem = f"{self._client.server} does not grant us {listed}."
                yield Finding(problem, "Grant what docs/operations/security.md lists.", ("views", view))


def _matches(template: Mapping[str, Any], index: str) -> bool:
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), index) for pattern in template["index_patterns"])
