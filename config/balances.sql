-- The write model of balances.yaml: what happened to each account, and never its present state.
CREATE TABLE account_events (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account_id  text NOT NULL,
    kind        text NOT NULL CHECK (kind IN ('deposit', 'withdrawal', 'transfer', 'fee')),
    amount      numeric(19, 2) NOT NULL,    -- negative when money leaves the account
    recorded_at timestamptz NOT NULL DEFAULT now()
);

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'account_events is append-only: record an event that corrects the mistake';
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON account_events
    EXECUTE FUNCTION refuse_change();

INSERT INTO account_events (account_id, kind, amount) VALUES
    ('ada',   'deposit',     100.10),
    ('ada',   'withdrawal', -20.00),
    ('brook', 'deposit',     0.20),
    ('ada',   'transfer',   -30.00),
    ('brook', 'transfer',    30.00),
    ('brook', 'fee',        -0.10);
