"""What `cdc init` writes for a database: its tables, and the documents that their foreign keys allow."""
