"""The two kinds of server."""

import subprocess
import sys

CONFIGURE = {"tables": ["items"], "search": {"items": {"from": "items"}}}


def test_wrong_type_for_the_server_is_told(rig):
    rig.configure(**CONFIGURE)
    assert rig.pipeline().sinks["search"].check() == []
    right = rig.search_type
    rig.search_type = "opensearch" if right == "elasticsearch" else "elasticsearch"
    rig.configure(**CONFIGURE)
    [finding] = rig.pipeline().sinks["search"].check()
    assert f"`type: {right}`" in finding.remedy
    rig.search_type = right


def test_missing_extra_is_told(offline_rig, monkeypatch):
    rig = offline_rig
    rig.search_type = "opensearch"
    rig.configure(**CONFIGURE)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "opensearchpy", None)
        [finding] = rig.pipeline().sinks["search"].check()
    assert "`opensearch` extra" in finding.remedy


def test_loading_the_sinks_imports_no_client_library():
    libraries = "{'elasticsearch', 'opensearchpy', 'urllib3'}"
    script = f"import sys, cdc_elasticsearch.opensearch; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
