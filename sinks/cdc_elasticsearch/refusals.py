"""Why a server will not make a view's index: foreseen by `cdc check`, and explained when it happens."""

import re
from collections.abc import Mapping
from typing import Any

from cdc import FatalError, Finding
from cdc_elasticsearch.client import HttpRefusal, SearchClient
from cdc_elasticsearch.settings import ElasticsearchSettings

_CANNOT_TELL = (400, 401, 403, 404, 405)  # these questions need rights on the whole cluster, which we do not ask for
_BUILT_IN_TEMPLATES = {
    name: {"index_patterns": [f"{name}-*-*"], "data_stream": {}} for name in ("logs", "metrics", "synthetics")
}
_FOR_DATA_STREAMS = re.compile(r"name \[(.*)\], because it matches with template \[(.*)\] that creates data streams")


def foreseen(client: SearchClient, settings: ElasticsearchSettings) -> list[Finding]:
    if (_ask(client, "/") or {}).get("version", {}).get("build_flavor") == "serverless":
        return [Finding.of(_serverless(client), ("url",))]
    templates, findings = _templates(client), []
    for view in settings.views:
        alias = settings.alias(view)
        matching = [name for name, template in templates.items() if _matches(template, f"{alias}-cdc-1")]
        chosen = max(matching, key=lambda name: templates[name].get("priority", 0), default=None)
        if chosen and "data_stream" in templates[chosen]:
            error = _data_streams_only(client, f"{alias}-cdc-*", chosen)
            serves = client.request("GET", f"/{alias}/_alias", ignore_unavailable="true")  # until its next rebuild
            findings.append(Finding(error.problem, error.remedy, ("views", view), "warning" if serves else "error"))
    return findings


def explained(client: SearchClient, owner: str, refused: HttpRefusal) -> FatalError:
    if "in serverless mode" in refused.reason:
        return _serverless(client)
    if names := _FOR_DATA_STREAMS.search(refused.reason):
        return _data_streams_only(client, names[1], names[2])
    return FatalError(
        f"{client.server} refused the index of {owner}: {refused.reason}",
        "Correct the view's `mappings` or `settings`, or the limit that the server names.",
    )


def _templates(client: SearchClient) -> Mapping[str, Mapping[str, Any]]:
    wanted = ",".join(f"*.index_template.{key}" for key in ("index_patterns", "priority", "data_stream"))
    if (listed := _ask(client, "/_index_template", filter_path=f"*.name,{wanted}")) is None:
        return _BUILT_IN_TEMPLATES if client.dialect.has_built_in_templates else {}
    return {each["name"]: each["index_template"] for each in listed.get("index_templates", [])}


def _matches(template: Mapping[str, Any], index: str) -> bool:
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), index) for pattern in template["index_patterns"])


def _ask(client: SearchClient, path: str, **query: str) -> dict[str, Any] | None:
    try:
        return client.decode(client.send("GET", path, None, _CANNOT_TELL, query), dict[str, Any])
    except HttpRefusal:
        return None


def _serverless(client: SearchClient) -> FatalError:
    return FatalError(
        f"{client.server} is an Elastic Cloud Serverless project, where index.gc_deletes cannot be set. "
        "Without it, a late write could bring a deleted row back.",
        "Use an Elastic Cloud Hosted deployment, or a cluster of your own.",
    )


def _data_streams_only(client: SearchClient, index: str, template: str) -> FatalError:
    return FatalError(
        f"{client.server} will not make the index {index}: its template '{template}' keeps that name for data streams.",
        "Give the view an `index:` that the template does not match, such as one with a prefix of your own.",
    )
