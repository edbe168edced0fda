"""TLS, logins and the least privileges, on all four servers."""

import pytest

from tests.conftest import MAJOR
from tests.security import life, logins
from tests.security.site import Site
from tests.support.secured import SecuredElasticsearch, SecuredKafka, SecuredPostgres, SecuredRedis


@pytest.fixture
def site(own_server, authority, tmp_path):
    kinds = {SecuredPostgres: {"major": MAJOR}, SecuredKafka: {}, SecuredElasticsearch: {}, SecuredRedis: {}}
    servers = [own_server(kind, start=False, authority=authority, **options) for kind, options in kinds.items()]
    for server in servers:
        server.launch()
    for server in servers:
        server.wait_until_ready()
    return Site(tmp_path, authority, *servers)


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_secured_servers(site, subtests):
    """One test, or each parallel worker would start the servers for itself."""
    for case in (*logins.CASES, life.least_privileges_serve_every_command):
        with subtests.test(case.__name__):
            case(site)
