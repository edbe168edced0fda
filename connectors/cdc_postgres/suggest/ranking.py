"""Tells `cdc init` which tables are a framework's bookkeeping, and which are the most likely to be searched."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from cdc_postgres.catalog.tables import PgRelation
from cdc_postgres.connection import PgConnection

FEW = 5

# By the kind of table. A name that an application might use too comes with columns that only the framework's has.
_BOOKKEEPING: Mapping[str, Mapping[str, str]] = {
    "migrations": {
        r"(\w+_)?schema_(migrations|versions?|history)|ar_internal_metadata|data_migrations|alembic_version": "",
        r"django_migrations|south_migrationhistory|databasechangelog(lock)?|__efmigrationshistory|sequelizemeta": "",
        r"(_prisma|_sqlx|__drizzle|knex|mikro_orm|seaql|gorp)_migrations(_lock)?|kysely_migration(_lock)?": "",
        r"goose_db_version|doctrine_migration_versions|typeorm_metadata|pgmigrations|phinxlog|_yoyo_\w+|aerich": "",
        r"(sqitch|supabase_migrations|atlas_schema_revisions|hdb_catalog)\.\w+": "",
        r"migrations": "migration batch|timestamp name",
    },
    "job queues": {
        r"delayed_jobs|good_jobs?(_\w+)?|solid_queue_\w+|que_(jobs|lockers|values)|queue_classic_jobs": "",
        r"oban_\w+|river_(job|leader|queue|migration|client\w*)|qrtz_\w+|jobrunr_\w+|procrastinate_\w+": "",
        r"(django_)?celery_\w+|djcelery_\w+|django_q_\w+|django_apscheduler_\w+|apscheduler_jobs": "",
        r"(pgboss|graphile_worker|hangfire)\.\w+|messenger_messages|shedlock|maintenance_tasks_runs": "",
        r"batch_(job|step)_(instance|execution(_params|_context)?)": "",
        r"(failed_)?jobs": "queue payload",
        r"job_batches": "pending_jobs",
    },
    "frameworks' own tables": {
        r"django_(admin_log|content_type|site|cache\w*)|auth_(group|permission|group_permissions)": "",
        r"\w+_user_permissions|auth_user_groups|thumbnail_kvstore|reversion_(revision|version)|silk_\w+": "",
        r"active_storage_variant_records|solid_(cache|cable)_\w+|friendly_id_slugs|flipper_(features|gates)": "",
        r"(blazer|pghero|telescope)_\w+|ahoy_(events|visits|messages)|pg_search_documents": "",
        r"versions": "item_type whodunnit",
        r"audits": "auditable_type audited_changes|auditable_type old_values",
        r"cache(_locks)?": "key expiration",
    },
}

_PROSE = re.compile(r"(\w+_)?(title|headline|subject|description|summary|body|content|text|bio)")
_NAME = re.compile(r"name|slug|handle")
_LOG = re.compile(r"(\w+_)?(events?|logs?|log_?entr(y|ies)|history|histories|audits?|stats|metrics)|analytics_\w+")
# What applications are usually about. Django puts the name of its app first, and joins words with nothing between.
_SUBJECT = re.compile(
    r"(\w+_)?(product|order|invoice|categor(y|ie)|article|post|page|topic|listing|project|issue|ticket|package|book"
    r"|course|recipe|document|message)s?|\w*(review|comment)s?"
)
_PARTY = re.compile(r"([^_]+_)?(user|account|customer|member|people|person|organi[sz]ation|compan(y|ie)|tenant)s?")
_USAGE = """
    SELECT c.oid, greatest(reltuples, 0),
           ARRAY(SELECT conrelid FROM pg_constraint WHERE contype = 'f' AND confrelid = c.oid AND conparentid = 0),
           (SELECT max(CASE WHEN opcname IN ('tsvector_ops', 'gin_trgm_ops', 'gist_trgm_ops') THEN 4
                            WHEN opcname ~ '_pattern_ops$' AND indexprs IS NOT NULL THEN 2 END)
              FROM pg_index JOIN pg_opclass o ON o.oid = ANY(indclass) WHERE indrelid = c.oid)
      FROM pg_class c WHERE c.oid = ANY(%s::oid[])
"""


def bookkeeping(schema: str, table: str, columns: Collection[str]) -> str | None:
    """Says of which kind a table is, if a common framework keeps it for itself."""
    for kind, patterns in _BOOKKEEPING.items():
        for pattern, signatures in patterns.items():
            named = any(re.fullmatch(pattern, name, re.IGNORECASE) for name in (table, f"{schema}.{table}"))
            if named and any(set(each.split()) <= set(columns) for each in signatures.split("|")):
                return kind
    return None


def is_log(relation: PgRelation) -> bool:
    return bool(_LOG.fullmatch(relation.name.lower()))


def importance(connection: PgConnection, relations: Mapping[int, PgRelation]) -> dict[int, float]:
    """Scores each table: others refer to it, it holds prose or a text index, and its name is a usual subject's."""
    by_column = defaultdict(set)  # Rails often leaves the foreign key out
    for each in relations.values():
        for column in each.attributes:
            by_column[each.schema, column.name].add(each.oid)
    telling = {oid for oid, each in relations.items() if not (is_log(each) or _holds_only_ids(each))}
    scores = dict.fromkeys(relations, 0.0)
    for oid, rows, constrained, text_index in connection.execute(_USAGE, [list(telling)]):
        relation = relations[oid]
        name, columns = relation.name.lower(), [each.name.lower() for each in relation.attributes]
        referrers = {*constrained, *by_column[relation.schema, f"{singular(name)}_id"]} & telling - {oid}
        prose = 2 * min(2, sum(bool(_PROSE.fullmatch(each)) for each in columns)) + any(map(_NAME.fullmatch, columns))
        usual = 3 * bool(_SUBJECT.fullmatch(name) or _PARTY.fullmatch(name))
        scores[oid] = 2 * math.log2(1 + len(referrers)) + prose + (text_index or 0) + usual + math.log10(1 + rows)
    return scores


def most_searched(relations: Collection[PgRelation], scores: Mapping[int, float]) -> list[int]:
    """The oids of a few tables, the likeliest first. Everything refers to its users and owners, so those come last."""
    best = sorted(relations, key=lambda each: (-scores[each.oid], each.label))[:FEW]
    best.sort(key=lambda each: bool(_PARTY.fullmatch(each.name.lower())))
    return [each.oid for each in best if scores[each.oid] >= scores[best[0].oid] / 2]


def name_similarity(parent: PgRelation, child: PgRelation) -> int:
    """How much their names say that one is part of the other: `shop_product`, and `shop_productimage`."""
    app, _, noun = singular(parent.name.lower()).rpartition("_")
    return 4 * bool(app and child.name.lower().startswith(f"{app}_")) + (noun in child.name.lower())


def singular(name: str) -> str:
    return re.sub(r"(?<=ss)es$|(?<!s)s$", "", re.sub(r"ies$", "y", name))


def _holds_only_ids(relation: PgRelation) -> bool:
    """Whether it does no more than link rows of other tables."""
    rest = [each.name for each in relation.attributes if each.name != "id" and not each.declared.startswith("time")]
    return len(rest) > 1 and all(name.endswith("_id") for name in rest)
