-- The tables that sessions.yaml caches, with a few rows to look at.
CREATE TABLE users (
    id    integer PRIMARY KEY,
    email text NOT NULL UNIQUE DEFERRABLE,
    name  text NOT NULL
);

CREATE TABLE sessions (
    id          integer PRIMARY KEY,
    user_id     integer NOT NULL REFERENCES users,
    valid_until timestamptz             -- NULL if it lasts until the user signs out
);

INSERT INTO users VALUES (1, 'ada@example.com', 'Ada'), (2, 'brook@example.com', 'Brook');
INSERT INTO sessions VALUES (1, 1, now() + interval '1 hour'), (2, 1, now() - interval '1 day'), (3, 2, NULL);
