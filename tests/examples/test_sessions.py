import json

import pytest

from tests.examples.example import set_up, succeeds
from tests.support.redis_cluster import running_cluster


@pytest.fixture(params=["single", pytest.param("cluster", marks=pytest.mark.extended)])
def rig(make_rig, request):
    if request.param == "single":
        yield make_rig()
        return
    with running_cluster() as cluster:
        rig = make_rig(cluster)
        rig.cache = cluster.client(decode_responses=True)
        yield rig


def test_users_follow_their_emails_and_sessions_end_on_time(rig):
    def names():
        return {
            email: rig.cache.hget(f"{rig.name}:user:{email}@example.com", "name") for email in ("ada", "brook", "c")
        }

    def expiries():
        return [rig.cache.pexpiretime(f"{rig.name}:session:{id}") for id in (1, 2, 3)]

    def valid_until(id):
        return rig.sql(f"SELECT floor(extract(epoch FROM valid_until) * 1000) FROM sessions WHERE id = {id}")[0][0]

    set_up(rig, "sessions")
    assert [each["name"] for each in json.loads(rig.cdc("plan", "--json").stdout)["builds"]] == [
        "cache.user",
        "cache.session",
    ]
    running = rig.start()
    rig.wait()
    assert names() == {"ada": "Ada", "brook": "Brook", "c": None}
    assert expiries() == [valid_until(1), -2, -1]

    rig.sql("""UPDATE users SET email = (SELECT email FROM users other WHERE other.id = 3 - users.id);
               UPDATE sessions SET valid_until = CASE id WHEN 2 THEN now() + '1 day' WHEN 3 THEN now() END""")
    rig.wait()
    assert names() == {"ada": "Brook", "brook": "Ada", "c": None}
    assert expiries() == [-1, valid_until(2), -2]

    rig.sql("UPDATE users SET email = 'c@example.com' WHERE name = 'Ada'")
    rig.wait()
    assert names() == {"ada": "Brook", "brook": None, "c": "Ada"}
    succeeds(rig, "verify")
    succeeds(rig, "status")
    running.close()
