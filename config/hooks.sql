-- The tables that hooks.yaml captures.
CREATE TABLE orders (
    id     integer PRIMARY KEY,
    status text NOT NULL,
    total  numeric(10, 2) NOT NULL,
    notes  text
);
CREATE TABLE posts (
    id   integer PRIMARY KEY,
    slug text NOT NULL UNIQUE,
    body text NOT NULL
);

-- Postgres then logs each row's old values: an order's former status, and a post's former slug.
ALTER TABLE orders REPLICA IDENTITY FULL;
ALTER TABLE posts REPLICA IDENTITY FULL;

INSERT INTO orders VALUES (1, 'paid', 39.90, 'Ring twice'), (2, 'open', 24.00, NULL);
INSERT INTO posts VALUES (1, 'hello', 'The first post'), (2, 'prices', 'What things cost');
