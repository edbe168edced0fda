-- The tables that catalog.yaml joins into one document a product, with a few rows to search for.
CREATE TABLE categories (
    id   integer PRIMARY KEY,
    name text NOT NULL
);

CREATE TABLE products (
    id           integer PRIMARY KEY,
    category_id  integer REFERENCES categories,
    name         text NOT NULL,
    price        numeric(10, 2) NOT NULL,
    discontinued boolean NOT NULL DEFAULT false
);

CREATE TABLE reviews (
    id         integer PRIMARY KEY,
    product_id integer NOT NULL REFERENCES products ON DELETE CASCADE,
    stars      integer NOT NULL CHECK (stars BETWEEN 1 AND 5),
    body       text NOT NULL,
    approved   boolean NOT NULL DEFAULT false
);

-- Otherwise Postgres would not say which product a deleted or moved review belonged to.
ALTER TABLE reviews REPLICA IDENTITY FULL;

-- These find the products of a changed category, and the reviews of a changed product.
CREATE INDEX ON products (category_id);
CREATE INDEX ON reviews (product_id);

INSERT INTO categories VALUES (1, 'Kitchen'), (2, 'Garden');

INSERT INTO products VALUES
    (1, 1, 'Steel kettle',   39.90, false),
    (2, 1, 'Coffee grinder', 54.00, false),
    (3, 2, 'Watering can',   12.50, false),
    (4, 1, 'Copper kettle',  89.00, true);

INSERT INTO reviews VALUES
    (1, 1, 5, 'Fast and quiet',              true),
    (2, 2, 5, 'Grinds evenly',               true),
    (3, 2, 2, 'Anything but quiet',          true),
    (4, 3, 5, 'Quiet, and holds ten litres', false);
