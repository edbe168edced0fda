-- The table that spend.yaml sums. A window's result appears three minutes after its end.
CREATE TABLE payments (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    user_id integer NOT NULL,
    amount  numeric(12, 2) NOT NULL,
    paid_at timestamptz NOT NULL DEFAULT now()
);
