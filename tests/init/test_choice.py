import pytest

from cdc_postgres.suggest.ranking import bookkeeping
from tests.init.written import assert_passes_check, connector, embeds, tables

SHOP = """
    CREATE TABLE brands (id int PRIMARY KEY, name text);
    CREATE TABLE users (id int PRIMARY KEY, name text, password_digest text);
    CREATE TABLE tags (id int PRIMARY KEY, name text);
    CREATE TABLE products (id int PRIMARY KEY, title text, description text, brand_id int REFERENCES brands);
    CREATE TABLE product_tags (product_id int REFERENCES products, tag_id int REFERENCES tags,
                               PRIMARY KEY (product_id, tag_id));
    CREATE TABLE reviews (product_id int REFERENCES products, user_id int REFERENCES users, stars int,
                          PRIMARY KEY (product_id, user_id));
    CREATE TABLE product_events (product_id int REFERENCES products, n int, title text, body text, summary text,
                                 PRIMARY KEY (product_id, n));
    CREATE TABLE product_tokens (product_id int PRIMARY KEY REFERENCES products, value text);
    CREATE TABLE articles (id int PRIMARY KEY, body text);
    CREATE INDEX ON articles USING gin (to_tsvector('english', body));
    CREATE INDEX ON products (brand_id); CREATE INDEX ON product_tags (tag_id); CREATE INDEX ON reviews (user_id);
    CREATE TABLE schema_migrations (version text PRIMARY KEY);
    CREATE TABLE good_jobs (id int PRIMARY KEY, description text, product_id int UNIQUE REFERENCES products);
"""
SETTINGS = "".join(f"CREATE TABLE setting_{n} (id int PRIMARY KEY, n int);" for n in range(30))


def views(rig):
    return {plan.name for plan in rig.pipeline().views}


@pytest.mark.parametrize(
    ("name", "columns", "kept"),
    [
        ("public.schema_migrations", "version", False),
        ("public.flyway_schema_history", "installed_rank", False),
        ("public.__EFMigrationsHistory", "MigrationId", False),
        ("public.django_celery_beat_periodictask", "id", False),
        ("public.django_content_type", "id", False),
        ("pgboss.job", "id", False),
        ("public.jobs", "id queue payload attempts", False),
        ("public.versions", "id item_type item_id whodunnit", False),
        ("public.migrations", "id migration batch", False),
        ("public.jobs", "id title salary", True),
        ("public.versions", "id package_id number", True),
        ("public.migrations", "id species route", True),
        ("public.river_crossings", "id", True),
        ("public.auth_user", "id", True),
        ("public.job", "id", True),
    ],
)
def test_bookkeeping_is_told_from_an_applications_table_of_the_same_name(name, columns, kept):
    assert (bookkeeping(*name.split("."), columns.split()) is None) == kept


def test_bookkeeping_is_listed_and_left_out_unless_it_is_named(rig, init):
    rig.sql(SHOP)
    said = init()
    assert "  migrations: schema_migrations\n" in said
    assert "  job queues: good_jobs\n" in said
    assert not {"schema_migrations", "good_jobs"} & (tables(rig).keys() | embeds(rig)["products_document"])

    init(table=["*.*", "good_jobs"], force=True)
    assert {"good_jobs", "brands"} <= tables(rig).keys()


def test_large_schema_gets_the_few_views_that_matter(rig, init):
    rig.sql(SHOP + SETTINGS)
    assert "Other tables, commented out" in init()
    assert {"products_document", "articles"} <= views(rig)
    assert len(views(rig)) <= 5
    assert not [name for name in views(rig) if name.startswith(("setting", "product_"))]
    assert_passes_check(rig)


def test_subjects_come_before_their_users_and_before_tables_that_only_links_refer_to(rig, init):
    def table(name, *columns):
        return f"CREATE TABLE {name} ({', '.join(['id int PRIMARY KEY', *columns])});"

    ddl = (
        table("users", "name text") + table("crates", "name text") + table("shop_order", "user_id int REFERENCES users")
    )
    ddl += table("promo_rules", "name text", "slug text", "description text")
    for n in range(8):
        ddl += table(f"part_{n}", "n int", "crate_id int", "user_id int REFERENCES users")  # with no key to crates
        ddl += table(f"link_{n}", "rule_id int REFERENCES promo_rules", "user_id int REFERENCES users")
    ddl += "".join(table(f"shop_line{n}", "n int", "order_id int NOT NULL REFERENCES shop_order") for n in range(2))
    rig.sql(ddl)
    said = init()
    assert "Views, the likeliest first: crates, shop_order, users.\n" in said
    assert f"/{rig.name}-crates/_search" in said


def test_embeds_that_are_part_of_the_row_come_before_others_and_logs_are_not_listed(rig, init):
    rig.sql("CREATE TABLE shop_item (id int PRIMARY KEY)")
    for name in ("analytics_item", *(f"cart_{n}" for n in range(12)), "shop_itemphoto"):
        rig.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, n int, item_id int REFERENCES shop_item)")
    said = init(table=["shop_item"])
    assert ("public.shop_itemphoto" in said, "analytics" in said) == (True, False)


def test_file_with_only_documents_on_loads_and_so_does_all_that_it_has_commented_out(rig, init, take_suggestions):
    rig.sql("CREATE TABLE posts (id int PRIMARY KEY, body text)")
    rig.sql("CREATE TABLE pins (id int PRIMARY KEY REFERENCES posts)")
    rig.sql(SETTINGS)
    init()
    assert (tables(rig), views(rig)) == ({}, {"posts_document"})
    assert_passes_check(rig)
    take_suggestions()
    assert "setting_7" in views(rig)
    assert_passes_check(rig)


def test_named_table_brings_its_related_tables_along_but_no_log_or_secret(rig, init):
    rig.sql(SHOP)
    said = init(table=["products"])
    assert views(rig) == {"products", "products_document"}
    assert embeds(rig) == {"products_document": {"brand", "tags", "reviews"}}
    reviews = connector(rig)["documents"]["products_document"]["embed"]["reviews"]
    assert reviews["embed"]["user"]["columns"] == ["id", "name"]
    assert "public.brands" in said
    assert "articles" not in rig.file.read_text()
    assert_passes_check(rig)
