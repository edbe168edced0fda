import pytest

from cdc.errors import ConfigError
from cdc.pipeline import load

# Loading a file touches no server, so nothing listens at these addresses.
FILE = """\
name: shop
kafka:
  brokers: 127.0.0.1:1
connectors:
  store:
    type: postgres
    url: postgresql://127.0.0.1:1/shop
    tables:
      - products
sinks:
  search:
    type: elasticsearch
    url: http://127.0.0.1:1
    views:
      products: {from: products}
  cache:
    type: redis
    url: redis://127.0.0.1:1
    views:
      product:
        from: products
        key: "product:{id}"
"""


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """`loaded(old, new, ...)` is the pipeline of a good file with these edits."""
    monkeypatch.chdir(tmp_path)

    def load_edited(*edits, encode=str.encode, **environment):
        text = FILE
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new, 1)
        path = tmp_path / "shop.yaml"
        path.write_bytes(encode(text))
        return load(path.relative_to(tmp_path), environment)

    return load_edited


@pytest.fixture
def refused(loaded):
    """As `loaded`, for a file that is refused. Returns the message."""

    def message(*edits, **options):
        with pytest.raises(ConfigError) as caught:
            loaded(*edits, **options)
        return str(caught.value)

    return message
