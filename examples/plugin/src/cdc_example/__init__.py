"""An example of each kind of plugin. docs/plugins.md walks through them."""
