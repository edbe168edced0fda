from tests.examples.example import set_up, succeeds


def test_rankings_follow_points_promotions_and_bans(rig):
    def ranking(key):
        return rig.cache.zrange(f"{rig.name}:{key}", 0, 9, desc=True, withscores=True, score_cast_func=int)

    set_up(rig, "leaderboard")
    rig.start()
    rig.wait()
    assert ranking("ranking") == [("2", 1040), ("1", 920), ("3", 610), ("4", 480), ("5", 75)]
    assert ranking("league:silver") == [("3", 610), ("4", 480)]

    rig.sql("""UPDATE players SET points = 1000, league = 'gold' WHERE name = 'Chen';
               UPDATE players SET banned = true WHERE name = 'Brook';
               DELETE FROM players WHERE name = 'Dara'""")
    rig.wait()
    assert ranking("ranking") == [("3", 1000), ("1", 920), ("5", 75)]
    assert ranking("league:gold") == [("3", 1000), ("1", 920)]
    assert ranking("league:silver") == []
    assert rig.keys("player:")["3"] == {"name": "Chen", "league": "gold"}

    rig.sql("UPDATE players SET banned = false")
    rig.wait()
    assert ranking("league:gold") == [("2", 1040), ("3", 1000), ("1", 920)]
    succeeds(rig, "verify")
