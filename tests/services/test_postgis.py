"""PostGIS's values in a search index. PostGIS itself says what each should be, and which a search should find."""

import json

import pytest

from cdc import packages
from cdc.dev.servers import Postgres
from cdc.verify import verify
from tests.conftest import MAJOR

TABLE = """
    CREATE SCHEMA extensions; CREATE EXTENSION postgis SCHEMA extensions; SET search_path = public, extensions;
    CREATE TABLE places (id int PRIMARY KEY, spot geography(Point), flat geometry(Point, 4326), loose geometry(Point),
        high geometry(PointZ, 4326), stops geometry(Point, 4326)[], mercator geometry(Point, 3857), own geometry,
        area geometry);
    INSERT INTO places SELECT id, p, p, ST_SetSRID(p, 0), ST_Force3D(p, 34), ARRAY[p], ST_Transform(p, 3857), p
      FROM (VALUES (1, 'POINT(13.4 52.5)'), (2, 'POINT(13.41 52.51)'), (3, 'POINT(-74 40.7)'), (4, 'POINT EMPTY'),
                   (5, NULL)) given (id, wkt), ST_GeomFromText(wkt, 4326) p;
    INSERT INTO places (id, loose) VALUES (6, 'POINT(373.4 52.5)'), (7, 'SRID=3857;POINT(13.4 52.5)')
"""
AREAS = [
    "POLYGON((13 52,14 52,14 53,13 53,13 52),(13.1 52.1,13.1 52.2,13.2 52.2,13.1 52.1))",
    "LINESTRING M(0 0 5,1 1 6)",
    "MULTIPOLYGON(((0 0,1 0,1 1,0 0)),((2 2,3 2,3 3,2 2)))",
    "MULTIPOINT(1 2,3 4)",
    "MULTILINESTRING((0 0,1 1),(2 2,3 3))",
    "GEOMETRYCOLLECTION(POINT(13.4 52.5),LINESTRING(0 0,1 1))",
]


class PostGis(Postgres):
    def program(self, name):
        return packages.conda(f"postgis-{self.major}", f"postgresql {self.major}.*", "postgis") / "bin" / name


@pytest.mark.parametrize("search", ["elasticsearch", "opensearch"])
def test_points_and_shapes_are_found_where_postgis_finds_them(make_rig, own_server, search):
    def found(query):
        hits = rig.search.search(index=f"{rig.name}-places", query=query, sort="id")["hits"]["hits"]
        return [(int(hit["_id"]),) for hit in hits]

    rig = make_rig(own_server(PostGis, major=MAJOR), search=search)
    rig.sql(TABLE)
    own = {"own": {"type": "geo_point"}}
    if search == "opensearch":  # Elastic's minimal build has no geo_shape
        own["area"] = {"type": "geo_shape"}
    rig.configure(["places"], {"places": {"from": "places", "mappings": own}})
    rig.start()
    rig.wait()
    for id, area in enumerate(AREAS, 1):
        rig.sql("UPDATE places SET area = %s WHERE id = %s", [f"SRID=4326;{area}", id])
    rig.wait()

    near = rig.sql("SELECT id FROM places WHERE extensions.ST_DWithin(spot, 'POINT(13.4 52.5)', 2000) ORDER BY 1")
    for field in ("spot", "flat", "loose", "high", "stops", "own"):
        assert found({"geo_distance": {"distance": "2km", field: [13.4, 52.5]}}) == near == [(1,), (2,)], field
    documents, [(hex_of_spot, mercator)] = (
        rig.documents("places"),
        rig.sql("SELECT spot, mercator FROM places WHERE id = 1"),
    )
    assert documents["1"]["high"] == {"type": "Point", "coordinates": [13.4, 52.5, 34]}
    assert documents["1"]["mercator"] == mercator
    assert {event["after"]["spot"] for event in rig.events("places") if event["after"]["id"] == 1} == {hex_of_spot}
    if "area" in own:
        shapes = rig.sql("SELECT id::text, extensions.ST_AsGeoJSON(area, 15, 0) FROM places WHERE area IS NOT NULL")
        assert {id: documents[id]["area"] for id, _ in shapes} == {id: json.loads(shape) for id, shape in shapes}
        point = {"type": "point", "coordinates": [13.5, 52.5]}
        assert found({"geo_shape": {"area": {"shape": point}}}) == [(1,)]
    pipeline = rig.pipeline()
    assert verify(pipeline, pipeline.views[0]).ok
