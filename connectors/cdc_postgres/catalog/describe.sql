-- Takes no lock on any table, so no migration can hold it up. That rules out pg_partition_tree and pg_get_expr.
WITH RECURSIVE descendant (root, oid, fingerprint) AS (
    SELECT inhparent, inhrelid, xmin::text FROM pg_inherits WHERE inhparent = ANY(%(oids)s::oid[])
    UNION ALL
    SELECT root, inhrelid, concat(fingerprint, ' ', i.xmin) FROM descendant JOIN pg_inherits i ON inhparent = descendant.oid
),
identity AS NOT MATERIALIZED (
    SELECT c.oid, json_build_object('setting', relreplident, 'columns', ARRAY(
               SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey[0:indnkeyatts - 1])
                WHERE indrelid = c.oid AND indisvalid AND indimmediate
                  AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
                ORDER BY attname)) AS value
      FROM pg_class c
)
SELECT json_build_object(
    'oid', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'kind', c.relkind,
    'logged', c.relpersistence = 'p',
    'storage', c.relfilenode::int8,
    'ancestors', (SELECT coalesce(json_agg(json_build_array(a.oid::int8, a.relnamespace::int8)), '[]')
                    FROM pg_partition_ancestors(c.oid) JOIN pg_class a ON a.oid = relid WHERE a.oid <> c.oid),
    'hashed', EXISTS (SELECT FROM pg_partitioned_table
                       WHERE partstrat = 'h' AND (partrelid = c.oid OR partrelid IN (SELECT oid FROM descendant WHERE root = c.oid))),
    'placement', (SELECT coalesce(min(xmin::text), '') FROM pg_depend
                   WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_namespace'::regclass),
    'identity', (SELECT value FROM identity WHERE identity.oid = c.oid),
    'owned', coalesce(pg_has_role(c.relowner, 'USAGE'), false),
    'schema_usable', coalesce(has_schema_privilege(n.oid, 'USAGE'), false),
    'selectable', coalesce(has_table_privilege(c.oid, 'SELECT'), false),
    'row_security', row_security_active(c.oid),
    'schema_oid', n.oid::int8,
    'edits', (SELECT md5(coalesce(string_agg(xmin::text, ' ' ORDER BY attnum), ''))
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
    'width', c.relnatts,
    'versions', (
        SELECT coalesce(json_object_agg(attnum, json_build_array(a.xmin::text::int8, coalesce(d.oid::int8, 0))), '{}')
          FROM pg_attribute a LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
         WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    -- Of a partitioned table, only the partitions say so.
    'defaulted', ARRAY(SELECT DISTINCT attname FROM (SELECT c.oid UNION ALL SELECT oid FROM descendant WHERE root = c.oid) part (oid)
                         JOIN pg_attribute ON attrelid = part.oid AND attnum > 0 AND atthasmissing),
    'attributes', (
        SELECT coalesce(json_agg(json_build_array(
                   attnum, attname, atttypid::int8, atttypmod, format_type(atttypid, atttypmod), attnotnull, attgenerated,
                   CASE WHEN attgenerated <> '' THEN (SELECT min(oid)::text FROM pg_attrdef WHERE adrelid = c.oid AND adnum = attnum)
                        ELSE '' END,
                   CASE WHEN attcollation IN (0, 'pg_catalog.default'::regcollation) THEN '' ELSE attcollation::regcollation::text END,
                   coalesce((SELECT NOT collisdeterministic FROM pg_collation WHERE oid = attcollation), false)) ORDER BY attnum), '[]')
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    -- From the expression's tree, since versions differ in what pg_depend says. A partition may have its own expression.
    'computed_from', (
        SELECT coalesce(json_agg(json_build_array(result.attnum, source.attnum)), '[]')
          FROM (SELECT c.oid UNION ALL SELECT oid FROM descendant WHERE root = c.oid) part (oid)
          JOIN pg_attribute generated ON generated.attrelid = part.oid AND generated.attgenerated <> ''
          JOIN pg_attrdef ON (adrelid, adnum) = (part.oid, generated.attnum)
         CROSS JOIN regexp_matches(adbin::text, ':varattno ([0-9]+)', 'g') number
          JOIN pg_attribute used ON (used.attrelid, used.attnum) = (part.oid, number[1]::int2)
          JOIN pg_attribute result ON (result.attrelid, result.attname) = (c.oid, generated.attname)
          JOIN pg_attribute source ON (source.attrelid, source.attname) = (c.oid, used.attname)),
    'unique', (
        SELECT coalesce(json_agg(json_build_object(
                   'primary', indisprimary, 'identity', indisreplident, 'immediate', indimmediate,
                   -- The constraint's oid if there is one, since REINDEX CONCURRENTLY changes the index's.
                   'fingerprint', concat_ws(' ', coalesce((SELECT min(oid) FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid
                                                        AND contype IN ('p', 'u')), indexrelid), indcollation),
                   'file', coalesce((SELECT concat(relfilenode, ' ', indcollation) FROM pg_class
                                      WHERE oid = indexrelid AND relfilenode <> 0), ''),
                   'columns', indkey[0:indnkeyatts - 1]) ORDER BY indexrelid), '[]')
          FROM pg_index WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL),
    'leaves', (
        SELECT coalesce(json_agg(json_build_object(
                   'oid', leaf.oid::int8, 'name', leaf.oid::regclass::text,
                   'logged', leaf.relkind = 'r' AND leaf.relpersistence = 'p',
                   'identity', (SELECT value FROM identity WHERE identity.oid = leaf.oid),
                   'fingerprint', concat(fingerprint, ' ', CASE WHEN leaf.relispartition THEN leaf.relfilenode END)) ORDER BY leaf.oid), '[]')
          -- A child can inherit from one table by several ways.
          FROM (SELECT oid, min(fingerprint) AS fingerprint FROM descendant WHERE root = c.oid GROUP BY oid) part
          JOIN pg_class leaf ON leaf.oid = part.oid
         WHERE leaf.relkind <> 'p' AND leaf.relpersistence <> 't')
)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = ANY(%(oids)s::oid[])
ORDER BY n.nspname, c.relname
