-- The tables that clicks.yaml joins.
CREATE TABLE searches (
    id          text PRIMARY KEY,
    terms       text NOT NULL,
    searched_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE clicks (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    search_id   text NOT NULL,
    url         text NOT NULL,
    clicked_at  timestamptz NOT NULL DEFAULT now(),  -- by the device's clock
    sent_at     timestamptz NOT NULL DEFAULT now(),  -- by the same
    received_at timestamptz NOT NULL DEFAULT now()   -- by the server's
);
