"""The pipeline file: from YAML to checked settings."""
