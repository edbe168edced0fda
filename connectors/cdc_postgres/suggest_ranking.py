"""Tells `cdc init` which tables are a framework's bookkeeping, and which are the most likely to be searched."""

import math
import re
from collections.abc import Collection, Mapping

from cdc_postgres.catalog.tables import PgRelation
from cdc_postgres.connection import PgConnection

FEW = 5

# By the kind of table. A name that an application might use too comes with columns that only the framework's has.
_BOOKKEEPING: Mapping[str, Mapping[str, str]] = {
    "records migrations": {
        r"(\w+_)?schema_(migrations|versions?|history)|ar_internal_metadata|data_migrations|alembic_version": "",
        r"django_migrations|south_migrationhistory|databasechangelog(lock)?|__efmigrationshistory|sequelizemeta": "",
        r"(_prisma|_sqlx|__drizzle|knex|mikro_orm|seaql|gorp)_migrations(_lock)?|kysely_migration(_lock)?": "",
        r"goose_db_version|doctrine_migration_versions|typeorm_metadata|pgmigrations|phinxlog|_yoyo_\w+|aerich": "",
        r"(sqitch|supabase_migrations|atlas_schema_revisions|hdb_catalog)\.\w+": "",
        r"migrations": "migration batch|timestamp name",
    },
    "belongs to a job queue": {
        r"delayed_jobs|good_jobs?(_\w+)?|solid_queue_\w+|que_(jobs|lockers|values)|queue_classic_jobs": "",
        r"oban_\w+|river_(job|leader|queue|migration|client\w*)|qrtz_\w+|jobrunr_\w+|procrastinate_\w+": "",
        r"(django_)?celery_\w+|djcelery_\w+|django_q_\w+|django_apscheduler_\w+|apscheduler_jobs": "",
        r"(pgboss|graphile_worker|hangfire)\.\w+|messenger_messages|shedlock|maintenance_tasks_runs": "",
        r"batch_(job|step)_(instance|execution(_params|_context)?)": "",
        r"(failed_)?jobs": "queue payload",
        r"job_batches": "pending_jobs",
    },
    "is a framework's own": {
        r"django_(admin_log|content_type|site|cache\w*)|auth_(group|permission|group_permissions)": "",
        r"\w+_user_permissions|auth_user_groups|thumbnail_kvstore|reversion_(revision|version)|silk_\w+": "",
        r"active_storage_variant_records|solid_(cache|cable)_\w+|friendly_id_slugs|flipper_(features|gates)": "",
        r"(blazer|pghero|telescope)_\w+|ahoy_(events|visits|messages)|pg_search_documents": "",
        r"versions": "item_type whodunnit",
        r"audits": "auditable_type audited_changes|auditable_type old_values",
        r"cache(_locks)?": "key expiration",
    },
}

_PROSE = re.compile(r"(\w+_)?(title|headline|subject|description|summary|body|content|text|bio)|name|slug")
_LOG = re.compile(r"(\w+_)?(events?|logs?|log_?entr(y|ies)|history|histories|audits?|stats|metrics)")
_USAGE = """
    SELECT c.oid, greatest(reltuples, 0),
           (SELECT count(DISTINCT conrelid) FROM pg_constraint
             WHERE contype = 'f' AND confrelid = c.oid AND conparentid = 0),
           EXISTS (SELECT FROM pg_index JOIN pg_opclass o ON o.oid = ANY(indclass)
                    WHERE indrelid = c.oid AND opcname IN ('tsvector_ops', 'gin_trgm_ops', 'gist_trgm_ops'))
      FROM pg_class c WHERE c.oid = ANY(%s::oid[])
"""


def bookkeeping(schema: str, table: str, columns: Collection[str]) -> str | None:
    """Says what a table is, if a common framework keeps it for itself."""
    for kind, patterns in _BOOKKEEPING.items():
        for pattern, signatures in patterns.items():
            named = any(re.fullmatch(pattern, name, re.IGNORECASE) for name in (table, f"{schema}.{table}"))
            if named and any(set(each.split()) <= set(columns) for each in signatures.split("|")):
                return kind
    return None


def is_log(relation: PgRelation) -> bool:
    return bool(_LOG.fullmatch(relation.name.lower()))


def most_searched(connection: PgConnection, relations: Collection[PgRelation]) -> list[int]:
    """The oids of a few tables, the likeliest first: others refer to them, and they hold prose or a text index."""
    by_oid, scores = {each.oid: each for each in relations}, {}
    for oid, rows, referrers, text_index in connection.execute(_USAGE, [list(by_oid)]):
        prose = sum(bool(_PROSE.fullmatch(each.name.lower())) for each in by_oid[oid].attributes)
        score = 2 * math.log2(1 + referrers) + 2 * min(prose, 3) + 4 * text_index + math.log10(1 + rows)
        scores[oid] = 0 if is_log(by_oid[oid]) else score
    best = sorted(scores, key=lambda oid: (-scores[oid], by_oid[oid].label))[:FEW]
    return [oid for oid in best if scores[oid] >= scores[best[0]] / 2]
