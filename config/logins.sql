-- The table that logins.yaml watches.
CREATE TABLE activity (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    user_id     integer NOT NULL,
    kind        text NOT NULL,
    happened_at timestamptz NOT NULL DEFAULT now()
);
