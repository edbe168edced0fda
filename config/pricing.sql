-- The tables that pricing.yaml joins. A rate is updated in place: its earlier values live on in the stream.
CREATE TABLE rates (
    currency   text PRIMARY KEY,
    rate       numeric(10, 4) NOT NULL,
    valid_from timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE customers (
    id   integer PRIMARY KEY,
    name text NOT NULL
);

CREATE TABLE orders (
    id          integer PRIMARY KEY,
    customer_id integer,
    currency    text NOT NULL,
    amount      numeric(12, 2) NOT NULL,
    ordered_at  timestamptz NOT NULL DEFAULT now()
);
