-- The table that shop.yaml captures, with a few rows to look at.
CREATE TABLE products (
    id    integer PRIMARY KEY,
    name  text NOT NULL,
    price numeric(10, 2) NOT NULL
);

INSERT INTO products VALUES (1, 'Kettle', 39.90), (2, 'Teapot', 24.00), (999, 'Espresso machine', 100.00);
