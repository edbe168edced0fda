"""The Elasticsearch sink."""

from cdc_elasticsearch.sink import ElasticsearchSink

__all__ = ["ElasticsearchSink"]
