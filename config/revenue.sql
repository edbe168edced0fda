-- The table that revenue.yaml sums.
CREATE TABLE orders (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    shop_id    integer NOT NULL,
    price      numeric NOT NULL,
    quantity   integer NOT NULL,
    cancelled  boolean NOT NULL DEFAULT false,
    ordered_at timestamptz NOT NULL DEFAULT now()
);

INSERT INTO orders (shop_id, price, quantity, ordered_at)
SELECT 1 + n % 3, 4.99 + n % 20, 1 + n % 4, now() - n * interval '10 minutes' FROM generate_series(0, 999) n;
