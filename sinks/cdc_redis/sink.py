"""The sink for Redis, and what `cdc check` asks of its server."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from cdc import CdcError, FatalError, Finding, Orphan, Sink, View
from cdc.errors import has_errors
from cdc_redis.bookkeeping import Bookkeeping, prefix_of
from cdc_redis.deployment import RedisDeployment
from cdc_redis.invalidate import InvalidatingView
from cdc_redis.meta import KeyLayout
from cdc_redis.settings import RedisSettings
from cdc_redis.sharded.bookkeeping import bookkeeping_of, views_with_bookkeeping
from cdc_redis.view import RedisView


class RedisSink(Sink):
    """A sink of `type: redis`."""

    Settings = RedisSettings

    def __init__(self, pipeline: str, name: str, settings: RedisSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._settings = settings
        self._deployment = RedisDeployment(settings, pipeline)
        self._reachable = True  # if Redis failed our own check, the views' checks do not wait for it again

    def check(self) -> list[Finding]:
        try:
            infos = self._deployment.infos()  # which first runs a script, to learn whether Redis is sharded
        except CdcError as error:
            self._reachable = False
            return [Finding.of(error, ("url",))]
        self._reachable = True
        return list(dict.fromkeys(finding for info in infos for finding in self._server_findings(info)))

    def view(self, name: str) -> View | InvalidatingView:
        views = self._settings.stored_views
        siblings = {other: KeyLayout(view.key, form=view.form) for other, view in views.items() if other != name}
        if name not in views:
            return InvalidatingView(self._deployment, self._settings.views[name], siblings)
        return RedisView(self._deployment, self._owner(name), views[name], siblings, self._reachable)

    def data_loss(self) -> FatalError | None:
        for info in self._deployment.infos():
            about_policy = (each for each in self._server_findings(info) if "maxmemory-policy" in each.problem)
            if info.get("evicted_keys") and has_errors(about_policy):
                return FatalError(
                    f"Redis has evicted keys under maxmemory-policy {info['maxmemory_policy']}, so the views of "
                    f"{self.name} may lack rows.",
                    "Give it more memory, run CONFIG SET maxmemory-policy noeviction, and then `cdc verify --repair`.",
                )
        return None

    def fingerprints(self, views: Collection[str]) -> Mapping[str, object]:
        """Each view's `meta`. Where there are shards, one of them can lose writes while that stays as it is."""
        if self._deployment.is_sharded:
            return {}
        stored = set(views).intersection(self._settings.stored_views)
        reads = [(0, ("HGETALL", self._bookkeeping(view).meta_key)) for view in stored]
        found = dict(zip(stored, self._deployment.execute(reads, despite=["WRONGTYPE"]), strict=True))
        if invalidating := set(views) - stored:
            found |= dict.fromkeys(invalidating, self._deployment.infos("server")[0].get("run_id", ""))
        return found

    def orphans(self) -> list[Orphan]:
        views = views_with_bookkeeping(self._deployment, self.pipeline, self.name)
        orphans = []
        for view in sorted(views - self._settings.stored_views.keys()):
            meta = self._bookkeeping(view).meta()
            name = meta.layouts[0].key if meta.layouts else f"{prefix_of(self._owner(view))}*"
            orphans.append(Orphan(view, name, (meta.origin.topic_id,) if meta.origin else ()))
        return orphans

    def remove(self, orphan: Orphan) -> None:
        if orphan.view in self._settings.stored_views:
            raise FatalError(f"The view {self.name}.{orphan.view} is in the pipeline file, so it is not an orphan.")
        self._bookkeeping(orphan.view).remove_view()

    def _server_findings(self, info: Mapping[str, Any]) -> Iterator[Finding]:
        if int(str(info["redis_version"]).partition(".")[0]) < 7:
            yield Finding(f"This is Redis {info['redis_version']}.", "Use version 7 or later.", ("url",))
        if info.get("role") == "slave" and not info.get("cluster_enabled"):
            yield Finding("This Redis is a replica.", "Name its primary in `url`, or use `sentinel`.", ("url",))
        policy = info.get("maxmemory_policy", "")
        if policy.startswith("allkeys-") and self._settings.stored_views:
            problem = f"With maxmemory-policy {policy}, Redis may drop rows of a view unnoticed."
            yield Finding(problem, "CONFIG SET maxmemory-policy noeviction (or a volatile-* one)", ("url",))
        for name, view in self._settings.views.items():
            if (view.ttl or view.expires_at) and policy.startswith("volatile-"):
                problem = f"With maxmemory-policy {policy}, Redis may drop this view's keys early."
                remedy = "Let readers fall back to the database, or CONFIG SET maxmemory-policy noeviction"
                yield Finding(problem, remedy, ("views", name, "ttl" if view.ttl else "expires_at"), "warning")

    def _bookkeeping(self, view: str) -> Bookkeeping:
        return bookkeeping_of(self._deployment, self._owner(view))

    def _owner(self, view: str) -> str:
        return f"{self.pipeline}:{self.name}:{view}"
