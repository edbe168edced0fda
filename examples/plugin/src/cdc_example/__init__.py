"""An example of each kind of plugin. docs/guides/plugins.md walks through them."""
