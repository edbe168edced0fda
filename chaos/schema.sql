CREATE TABLE accounts (id int PRIMARY KEY, name text, balance int, biography text, rev bigint);
CREATE TABLE orders (
    id int PRIMARY KEY, account_id int NOT NULL REFERENCES accounts, amount numeric(12, 2), rev bigint
);
CREATE TABLE lines (
    id int PRIMARY KEY, order_id int NOT NULL REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE, quantity int
);
CREATE TABLE products (id int PRIMARY KEY, name text, shelf int NOT NULL, price int, secret text, rev bigint);
CREATE TABLE sessions (id int PRIMARY KEY, token int UNIQUE DEFERRABLE, valid_until timestamptz);
CREATE TABLE readings (
    id int PRIMARY KEY, sensor int, taken_at timestamptz NOT NULL, value numeric(12, 2), note text, tags jsonb, rev bigint
);
CREATE INDEX ON orders (account_id);
CREATE INDEX ON lines (order_id);
ALTER TABLE accounts ALTER biography SET STORAGE EXTERNAL;  -- a value that updates do not send
ALTER TABLE orders REPLICA IDENTITY FULL;
ALTER TABLE lines REPLICA IDENTITY FULL;

-- The checker's oracle. It commits with each change, so a failover loses both or neither, and it needs no slot.
-- A row stays locked until its transaction ends, so `seq` is in commit order for any one key.
CREATE TABLE journal (seq bigserial PRIMARY KEY, xid bigint, relation text, op text, id int, rev bigint);

CREATE FUNCTION revise() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.rev := extract(epoch FROM clock_timestamp()) * 1000000;
    RETURN NEW;
END $$;

-- Its argument is the table's name, which a migration may have taken away for a while.
CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    xid bigint := pg_current_xact_id()::text;
    in_place boolean := coalesce(OLD.id = NEW.id, false);
BEGIN
    IF TG_OP <> 'INSERT' AND NOT in_place THEN
        INSERT INTO journal VALUES (DEFAULT, xid, TG_ARGV[0], 'd', OLD.id, NULL);
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO journal VALUES (DEFAULT, xid, TG_ARGV[0], CASE WHEN in_place THEN 'u' ELSE 'c' END, NEW.id, NEW.rev);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER revise BEFORE INSERT OR UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION revise();
CREATE TRIGGER revise BEFORE INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION revise();
CREATE TRIGGER revise BEFORE INSERT OR UPDATE ON products FOR EACH ROW EXECUTE FUNCTION revise();
CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION record('accounts');
CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION record('orders');
CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON products FOR EACH ROW EXECUTE FUNCTION record('products');

INSERT INTO accounts
SELECT n, 'account ' || n, 0, CASE WHEN n % 10 = 0 AND n <= 50 THEN repeat(md5(n::text), 80) END
  FROM generate_series(1, 200) n;
INSERT INTO orders SELECT n, n % 50 + 1, n * 1.25 FROM generate_series(1, 300) n;
INSERT INTO lines SELECT n, n % 300 + 1, 1 FROM generate_series(1, 500) n;
INSERT INTO products SELECT n, 'product ' || n, n % 4, n, md5(n::text) FROM generate_series(1, 150) n;
INSERT INTO sessions SELECT n, n FROM generate_series(1, 100) n;
INSERT INTO readings SELECT n, n % 7, '2024-01-01 00:00Z', n, NULL, NULL, 0 FROM generate_series(1, 18000, 2) n;

-- The application never writes these, so no fault excuses a view that misses one.
INSERT INTO accounts SELECT n, 'untouched', 0 FROM generate_series(901, 920) n;
INSERT INTO orders SELECT n, n, 1 FROM generate_series(901, 920) n;
INSERT INTO products SELECT n, 'untouched', n % 4, n, md5(n::text) FROM generate_series(901, 920) n;
