"""An amount has the decimals of the database's currency."""

import subprocess

from cdc.dev.servers import Postgres
from cdc_flink.tables import digits_of
from tests.support.rig import in_order
from tests.values.test_keys import delete_unseen, refresh

YEN, DINAR = "ja_JP.UTF-8", "ar_KW.UTF-8"
ROWS = "SELECT price::numeric::text, ARRAY[parts[1]::numeric::text] FROM items"


class PostgresWithLocales(Postgres):
    def environment(self):
        return {"LOCPATH": str(self.directory / "locales")}

    def prepare(self):
        folder = self.make_directory(self.directory / "locales")
        for name in (YEN, DINAR):
            subprocess.run(["localedef", "-i", name.partition(".")[0], "-f", "UTF-8", folder / name], check=True)
        return super().prepare()


def test_amounts_are_those_that_postgres_gives(make_rig, own_server):
    rig = make_rig(own_server(PostgresWithLocales))
    rig.sql("CREATE TABLE items (price money PRIMARY KEY, parts money[])")
    dear = {"table": "items", "where": {"price": {"gte": 500}}, "topic": rig.topic("dear")}
    rig.configure(["items"], documents={"dear": dear})

    for currency, amounts, scale in [(YEN, ["500", "499", "0"], 0), (DINAR, ["500.001", "499.999", "-0.005"], 3)]:
        rig.sql(f"ALTER DATABASE {rig.name} SET lc_monetary = '{currency}'")
        rig.url += f" application_name={currency}"  # for new sessions, which alone get the setting
        running = rig.start()
        rig.wait()
        rig.sql("INSERT INTO items SELECT n, ARRAY[n] FROM unnest(%s::numeric[]) n", [amounts])
        rig.sql("INSERT INTO items VALUES (7, ARRAY[7]), (-9000000000000000, ARRAY[1])" if scale == 0 else "SELECT")
        rig.wait()
        delete_unseen(rig, "DELETE FROM items WHERE price::numeric = 7")
        refresh(rig, "items", [record.key for record in rig.records(rig.topic("items"))])
        rig.wait()

        expected = in_order({"price": price, "parts": parts} for price, parts in rig.sql(ROWS))
        assert rig.topic_rows("items") == expected
        assert set(amounts) <= {row["price"] for row in expected}
        assert [row["price"] for row in rig.topic_rows("dear")] == amounts[:1]
        schema = rig.pipeline().connectors["store"].check((), ()).schemas[rig.topic("items")]
        assert digits_of(schema.columns[0].type) == (19, scale)
        running.stop()
