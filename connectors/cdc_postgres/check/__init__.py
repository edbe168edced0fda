"""What `cdc check` and `cdc plan` say of Postgres. It changes nothing."""
