"""The index of statuses of Mastodon, from a reduced schema with the same facts, and with no transform.

It holds each status that is not deleted and is no boost. Its `text` joins the content warning, the body, a poll's
options and the descriptions of attachments. `searchable_by` lists the local accounts that wrote it, are mentioned in
it, or have favourited, boosted, bookmarked or voted on it.

Two things are not reproduced. A remote status's HTML loses its tags by a regular expression here, and by a parser
there, which also decodes entities. And Elasticsearch's minimal build has no English analyzer for `text.stemmed`.
"""

from ruamel.yaml import YAML

from tests.documents.shop import configure

SCHEMA = """
    CREATE TABLE accounts (id bigint PRIMARY KEY, username varchar NOT NULL, domain varchar);
    CREATE TABLE statuses (
        id bigint PRIMARY KEY, account_id bigint NOT NULL REFERENCES accounts ON DELETE CASCADE,
        text text NOT NULL DEFAULT '', spoiler_text text NOT NULL DEFAULT '', uri varchar, local boolean,
        reblog_of_id bigint REFERENCES statuses ON DELETE CASCADE, poll_id bigint, deleted_at timestamp,
        ordered_media_attachment_ids bigint[]);
    CREATE TABLE favourites (
        id bigserial PRIMARY KEY, account_id bigint REFERENCES accounts ON DELETE CASCADE,
        status_id bigint REFERENCES statuses ON DELETE CASCADE);
    CREATE TABLE bookmarks (LIKE favourites INCLUDING ALL);
    CREATE TABLE mentions (LIKE favourites INCLUDING ALL, silent boolean NOT NULL DEFAULT false);
    CREATE TABLE polls (id bigint PRIMARY KEY, status_id bigint, options varchar[] NOT NULL);
    CREATE TABLE poll_votes (id bigserial PRIMARY KEY, account_id bigint, poll_id bigint);
    CREATE TABLE media_attachments (id bigint PRIMARY KEY, status_id bigint, description text);

    INSERT INTO accounts VALUES (1, 'ada', NULL), (2, 'bo', NULL), (3, 'cy', 'far.example'), (4, 'di', NULL);
    INSERT INTO statuses (id, account_id, text, spoiler_text, uri, poll_id, ordered_media_attachment_ids) VALUES
        (10, 1, 'Lunch?', 'food', NULL, 7, '{2,1}'), (11, 3, '<p>Hello <b>all</b></p>', '', 'far/11', NULL, NULL);
    INSERT INTO polls VALUES (7, 10, '{soup,salad}');
    INSERT INTO media_attachments VALUES (1, 10, 'a bowl'), (2, 10, 'a plate'), (3, 10, 'removed'), (4, 11, 'a hill');
"""
STATUS = r"""
key: id
sql: |
  SELECT s.id, s.account_id,
         concat_ws(E'\n\n', spoiler_text,
           CASE WHEN local OR uri IS NULL THEN text ELSE regexp_replace(text, '<[^>]*>', '', 'g') END,
           array_to_string(p.options, E'\n\n'),
           (SELECT string_agg(description, E'\n\n' ORDER BY array_position(ordered_media_attachment_ids, m.id), m.id)
              FROM media_attachments m
             WHERE status_id = s.id AND coalesce(m.id = ANY (ordered_media_attachment_ids), true))) AS text,
         ARRAY(SELECT id FROM accounts WHERE domain IS NULL AND id IN (
                 SELECT s.account_id
                 UNION SELECT account_id FROM mentions WHERE status_id = s.id AND NOT silent
                 UNION SELECT account_id FROM favourites WHERE status_id = s.id
                 UNION SELECT account_id FROM bookmarks WHERE status_id = s.id
                 UNION SELECT account_id FROM statuses WHERE reblog_of_id = s.id AND deleted_at IS NULL
                 UNION SELECT account_id FROM poll_votes v JOIN polls ON polls.id = v.poll_id WHERE status_id = s.id)
               ORDER BY 1) AS searchable_by
    FROM statuses s LEFT JOIN polls p ON p.id = s.poll_id
   WHERE deleted_at IS NULL AND reblog_of_id IS NULL
"""


def test_mastodons_statuses_are_searchable_by_those_who_had_to_do_with_them(rig):
    rig.sql(SCHEMA)
    configure(rig, search={"statuses": {"from": "status"}}, status=YAML(typ="safe", pure=True).load(STATUS))
    connector = rig.pipeline().connectors["store"]
    for _ in range(2):  # replica identities, and then indexes
        for statement in (line for each in connector.check((), ()).findings for line in each.sql.splitlines()):
            rig.sql(statement)
    assert [each.level for each in connector.check((), ()).findings] == ["note"]  # so every table has a path
    rig.start()

    def indexed(field):
        rig.wait()
        return {int(key): document[field] for key, document in rig.documents("statuses").items()}

    assert indexed("text") == {
        10: "food\n\nLunch?\n\nsoup\n\nsalad\n\na plate\n\na bowl",
        11: "\n\nHello all\n\na hill",
    }
    for change, expected in [
        ("INSERT INTO poll_votes (account_id, poll_id) VALUES (2, 7), (3, 7)", {10: [1, 2], 11: []}),
        ("INSERT INTO statuses (id, account_id, reblog_of_id) VALUES (12, 4, 11)", {10: [1, 2], 11: [4]}),
        (
            """INSERT INTO mentions (account_id, status_id, silent) VALUES (1, 11, false), (2, 11, true);
               INSERT INTO bookmarks (account_id, status_id) VALUES (4, 10)""",
            {10: [1, 2, 4], 11: [1, 4]},
        ),
        ("UPDATE accounts SET domain = 'moved.example' WHERE id = 4", {10: [1, 2], 11: [1]}),
        (
            """INSERT INTO favourites (account_id, status_id) VALUES (2, 11);
               UPDATE statuses SET deleted_at = '2026-01-01' WHERE id = 10""",
            {11: [1, 2]},
        ),
    ]:
        rig.sql(change)
        assert indexed("searchable_by") == expected, change
    rig.sql("UPDATE media_attachments SET description = 'a mountain' WHERE id = 4")
    assert indexed("text") == {11: "\n\nHello all\n\na mountain"}
    assert rig.cdc("verify").returncode == 0
