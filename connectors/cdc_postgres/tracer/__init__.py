"""Works out, from a query's text, how a changed row leads to the keys that it can touch. It knows no connection."""
