"""The real all-MiniLM-L6-v2, from Hugging Face and from a folder."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest
from huggingface_hub import constants, snapshot_download

from cdc import FatalError, TransientError
from cdc_elasticsearch.embeddings import loading
from cdc_elasticsearch.embeddings.files import ModelUsage, files_in
from cdc_elasticsearch.embeddings.loading import LazyModel, SinkModels, StillLoading
from cdc_elasticsearch.embeddings.local import pooled
from cdc_elasticsearch.embeddings.settings import VectorSettings
from tests.elasticsearch.looking import hits, inspector_of, scanned
from tests.sinks.direct import Direct
from tests.support.embeddings import MODEL, model_files, real_model

pytestmark = pytest.mark.servers

ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
# The first numbers of each text's vector, by sentence-transformers on PyTorch.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def write_model(folder):
    """As the original's repository has it."""
    files = model_files()
    settings = snapshot_download(
        ORIGINAL, revision=files.revision.split()[1], allow_patterns=["modules.json", "*config.json"]
    )
    shutil.copytree(settings, folder, ignore=shutil.ignore_patterns("onnx", "*.safetensors", "tokenizer.json"))
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").symlink_to(files.graph)
    shutil.copy(files.tokenizer, folder)
    return folder


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "mini")


def test_vectors_are_those_of_the_reference_implementation():
    assert model_files().usage == ModelUsage(max_tokens=256, lower_case=False, pooling="mean", normalize=True)
    for text, [vector] in real_model().embed(REFERENCE).items():
        assert list(vector[:8]) == pytest.approx(REFERENCE[text], abs=1e-5)


def test_text_past_the_limit_of_tokens_is_embedded_to_its_end():
    fitting, question = "word " * 253 + "end", "something to boil water in"
    long = "The invoice is due at the end of the month. " * 60 + "\n\n" + "This kettle boils a litre quickly. " * 20
    found = real_model().embed([fitting, f"{fitting} more", long.strip(), question])
    assert [len(found[fitting]), len(found[f"{fitting} more"])] == [1, 2]
    first, *_, last = (numpy.dot(each, found[question][0]) for each in found[long.strip()])
    assert first < 0.1 and last > 0.3


@pytest.mark.parametrize(
    ("mode", "vector"),
    [
        ("cls", [1, -4]),
        ("lasttoken", [3, -2]),
        ("max", [3, -2]),
        ("mean", [2, -3]),
        ("mean_sqrt_len_tokens", [2.828, -4.243]),
    ],
)
def test_pooling_ignores_the_padding(mode, vector):
    states, mask = numpy.array([[[1.0, -4], [3, -2], [9, 9]]]), numpy.array([[True, True, False]])
    assert pooled(states, mask, mode).tolist() == [pytest.approx(vector, abs=1e-3)]


def test_model_is_known_by_what_its_files_hold(folder):
    def fingerprint():
        return files_in(folder, "It").fingerprint

    (folder / "README.md").write_text("Edited.")
    (modules := folder / "modules.json").write_bytes(b"\xef\xbb\xbf" + modules.read_bytes().replace(b"\n", b"\r\n"))
    seen = [fingerprint()]
    assert seen == [model_files().fingerprint]
    edit(folder / "1_Pooling/config.json", pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    seen.append(fingerprint())
    edit(folder / "sentence_bert_config.json", max_seq_length=None)
    seen.append(fingerprint())
    modules.write_text(json.dumps(json.loads(modules.read_text("utf-8-sig"))[:2]))
    seen.append(fingerprint())
    assert files_in(folder, "It").usage == ModelUsage(512, False, "cls", False)
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (folder / name).unlink()
        (folder / name).write_text("other")
        seen.append(fingerprint())
    assert len(set(seen)) == 6


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("onnx/model.onnx", None, "lacks onnx/model.onnx"),
        ("onnx/model.onnx", "a pointer of Git LFS", "cannot be loaded"),
        ("modules.json", None, "how to pool"),
        ("modules.json", "[", "unreadable modules.json"),
        ("modules.json", '[{"type": "Transformer"}, {"type": "Pooling"}, {"type": "a.Dense"}]', "Pooling, Dense"),
        ("1_Pooling/config.json", '{"pooling_mode": ["cls", "mean"]}', "pools by cls and mean"),
    ],
)
def test_model_that_would_give_wrong_vectors_is_refused(folder, name, content, told):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(FatalError, match=told):
        SinkModels([], folder.parent).model(VectorSettings(text="{a}", model="./mini")).get()


def test_missing_extra_is_told(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(FatalError, match="`vectors` extra"):
        SinkModels([], tmp_path).model(VectorSettings(text="{a}", model=MODEL)).get()


def test_long_download_does_not_hold_up_the_loop(monkeypatch):
    monkeypatch.setattr(loading, "LOADING_SECONDS", 0)
    downloaded = threading.Event()
    lazy = LazyModel("The model", lambda: downloaded.wait(30))
    with pytest.raises(StillLoading):
        lazy.get()
    downloaded.set()
    assert lazy.get() is True


@pytest.mark.extended
def test_index_stays_at_its_commit_when_the_branch_moves(rig, tmp_path, monkeypatch):
    """The original's name, with a cache of Hugging Face that the test fills and moves."""
    repository, vector = tmp_path / f"models--{ORIGINAL.replace('/', '--')}", {"text": "{name}", "model": ORIGINAL}
    old, new = "a" * 40, "b" * 40
    write_model(repository / "snapshots" / old)
    edit(write_model(repository / "snapshots" / new) / "1_Pooling/config.json", pooling_mode="cls")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TransientError, match=f"{ORIGINAL} cannot be downloaded"):
        Direct(rig, "search", vectors={"meaning": vector})

    def stored(branch, **more):
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(branch)
        items = Direct(rig, "search", vectors={"meaning": vector | more})
        items.apply(items.put(1, id=1, name=text))
        [passage] = hits(items)[0]["_source"]["meaning"]["passages"]
        return passage["vector"][:8]

    text = next(iter(REFERENCE))
    assert stored(old) == stored(new) == pytest.approx(REFERENCE[text], abs=1e-5)
    assert stored(new, revision="main") != pytest.approx(REFERENCE[text], abs=1e-3)


def test_edited_folder_needs_a_rebuild_and_never_mixes_two_models(rig, folder):
    settings = {"vectors": {"meaning": {"text": "{name}", "model": "./mini"}}}
    old = Direct(rig, "search", **settings)
    old.apply(old.put(1, id=1, name="Kettle"))
    assert old.view.needs_rebuild(old.generation, old.schema) is None
    edit(folder / "1_Pooling/config.json", pooling_mode="cls")

    restarted = Direct(rig, "search", create=False, **settings)
    restarted.generation, restarted.offset = old.generation, 0
    assert "the model in ./mini has changed" in restarted.view.needs_rebuild(old.generation, old.schema)
    with pytest.raises(FatalError, match="has changed since"):
        restarted.apply(old.put(2, id=2, name="Toaster"))

    before = scanned(inspector_of(old))["1"].content
    old.create()  # by the process that has the old files loaded
    old.apply(old.put(1, id=1, name="Kettle"))
    assert old.view.needs_rebuild(old.generation, old.schema) is None
    assert scanned(inspector_of(old))["1"].content != before
    [rejection] = restarted.apply(old.put(2, id=2, name="Toaster"), old.put(3, id=1, name="Kettle"))
    assert "A new index is being filled" in rejection.reason


def test_loading_a_pipeline_imports_no_model_library(offline_rig):
    offline_rig.configure(["items"], {"items": {"from": "items", "vectors": {"v": {"text": "{a}", "model": MODEL}}}})
    script = f"""if True:
        import sys, cdc
        cdc.load({str(offline_rig.file)!r})
        assert not {{"numpy", "onnxruntime", "tokenizers", "huggingface_hub"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], env=offline_rig.environment, check=True)
