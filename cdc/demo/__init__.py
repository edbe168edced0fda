"""`cdc demo`: an application of its own, which uses the stores and the `cdc` command as any user would."""
