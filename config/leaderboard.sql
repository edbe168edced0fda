-- The table that leaderboard.yaml ranks, with a few players to look at.
CREATE TABLE players (
    id     integer PRIMARY KEY,
    name   text NOT NULL,
    email  text NOT NULL,
    league text,                -- NULL until the player is placed
    points integer NOT NULL DEFAULT 0,
    banned boolean NOT NULL DEFAULT false
);

INSERT INTO players VALUES
    (1, 'Ada',   'ada@example.com',   'gold',   920),
    (2, 'Brook', 'brook@example.com', 'gold',   1040),
    (3, 'Chen',  'chen@example.com',  'silver', 610),
    (4, 'Dara',  'dara@example.com',  'silver', 480),
    (5, 'Emil',  'emil@example.com',  NULL,     75);
