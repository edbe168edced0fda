"""Views on a Redis Cluster, or on shards behind one address. Start at writer.py."""
