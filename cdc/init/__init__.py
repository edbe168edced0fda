"""`cdc init`: from what a connector suggests to a pipeline file."""
