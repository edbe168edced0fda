"""The file as text: encodings, variables, anchors, limits and secrets."""

import codecs

import pytest

KAFKA = "  brokers: 127.0.0.1:1\n"
POSTGRES = "postgresql://127.0.0.1:1/shop"


def with_property(value):
    login = "    security.protocol: sasl_plaintext\n    sasl.mechanism: PLAIN\n    sasl.username: me\n"
    return KAFKA, f"{KAFKA}  properties:\n    sasl.password: {value}\n{login}"


def password(pipeline):
    return pipeline.kafka.settings.properties["sasl.password"].get_secret_value()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be"],
)
def test_file_saved_on_windows_has_the_same_values_and_lines(loaded, refused, encode):
    assert password(loaded(*with_property("größe"), encode=encode)) == "größe"
    assert refused("tables:", "tabels:", encode=encode).startswith("shop.yaml:8: ")


def test_file_in_a_legacy_encoding_is_refused(refused):
    assert "Save it as UTF-8" in refused(*with_property("größe"), encode=lambda text: text.encode("latin-1"))


def test_repeated_key_names_both_lines(refused):
    assert refused("sinks:", "name: other\nsinks:").startswith(
        "shop.yaml:10: name: this key is repeated: it is also on line 1."
    )


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${A}", "x: [y] # z"),
        ("a${B}c${B}", "abcb"),
        ("${UNSET:-a:b}", "a:b"),
        ("${EMPTY:-d}", "d"),
        ("${B:-d}", "b"),
        ("x${UNSET:-}", "x"),
        ("$${B}", "${B}"),
        ("$B$$", "$B$$"),
        ("${INDIRECT}", "${B}"),
        ("x # ${UNSET}", "x"),
    ],
)
def test_variable_is_filled_in_once_and_never_read_as_yaml(loaded, written, value):
    assert password(loaded(*with_property(written), A="x: [y] # z", B="b", EMPTY="", INDIRECT="${B}")) == value


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("${UNSET}", "the environment variable UNSET is not set."),
        ("${EMPTY}", "the environment variable EMPTY is empty."),
        *((form, "expected ${NAME} or") for form in ("${B", "${}", "${B-d}", "${B:?d}", "${UNSET:-${B}}")),
    ],
)
def test_variable_without_a_value_or_in_another_form_is_refused(refused, written, problem):
    message = refused(*with_property(written), B="b", EMPTY="")
    assert message.startswith(f"shop.yaml:5: kafka.properties.sasl.password: {problem}")


def test_number_may_come_from_a_variable(loaded):
    assert loaded(KAFKA, KAFKA + "  partitions: ${N}\n", N="12").kafka.settings.partitions == 12


@pytest.mark.parametrize("text", ["007", "1.10", "0x1F", "1e3", "1_000", "True", "no", "2024-01-02", "12:30", "42"])
def test_text_that_looks_like_another_type_keeps_its_spelling(loaded, text):
    assert password(loaded(*with_property(text))) == text


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(loaded):
    views = """
      a: &a {from: products, as: json, key: "a:{id}"}
      b: &b {from: products, as: hash, key: "b:{id}"}
      c: {key: "c:{id}", <<: [*a, *b]}
      product:
"""
    views = loaded("\n      product:\n", views).file.data["sinks"]["cache"]["views"]
    assert views["c"] == {"from": "products", "as": "json", "key": "c:{id}"}


def laughs(first, levels):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (laughs("x", 6), "over 100000 values"),
        (laughs("x" * 20_000, 3), "over 16 MB"),
        ("a: &a [*a]\n", "64 levels"),
        ("a: &a {<<: *a}\n", "64 levels"),
        (f"a: {'[' * 70}{']' * 70}\n", "64 levels"),
        (f"a:\n {'- ' * 2000}\n", "64 levels"),
        (f"# {'x' * (1 << 20)}\n", "limit of 1 MB"),
        ("a: {<<: 1}\n", "can only merge mappings"),
        ("a: !!python/name:os.getcwd ''\n", "cannot be read"),
        ("a: !!int ''\n", "cannot be read"),
        ('a: "\\UFFFFFFFF"\n', "out of range"),
        ("%YAML 1.9\n---\n", "out of range"),
        ("a: 1\n---\n", "shop.yaml:2: this is not valid YAML: found another document"),
        ("a:\n\tb: 1\n", "shop.yaml:2: this is not valid YAML"),
        ("a: {id}:x\n", "shop.yaml:1: this is not valid YAML"),
    ],
    ids=lambda value: value[:24],
)
def test_file_that_is_too_large_or_malformed_is_refused(refused, text, problem):
    assert problem in refused("name:", f"{text}name:")


@pytest.mark.parametrize(
    "edit",
    [
        with_property("*hunter2"),
        with_property("!hunter2!x"),
        with_property("!hunter2"),
        with_property("hunter2: x"),
        with_property("[hunter2]"),
        with_property('"hunter2'),
        (KAFKA, KAFKA + "  properties: {sasl.password:hunter2}\n"),
        (KAFKA, KAFKA + "  properties: {sasl.password=hunter2}\n"),
        (KAFKA, KAFKA + "  properties: {sasl.pasword: hunter2}\n"),
        (KAFKA, "  brokers: me:hunter2@127.0.0.1:1\n"),
        (f"url: {POSTGRES}", "password: hunter2"),
        (f"url: {POSTGRES}", "ulr: postgresql://me:hunter2@127.0.0.1:1/shop"),
        (POSTGRES, "postgresql://me:a@hunter2@127.0.0.1:1/shop"),
        (POSTGRES, "postgresql://me:1/hunter2@127.0.0.1:1/shop"),
        (POSTGRES, "postgresql://me:hunter2%zz@127.0.0.1:1/shop"),
        (POSTGRES, "jdbc:mysql://127.0.0.1:1/shop?password=hunter2"),
        ("http://", "http://me:hunter2/x@"),
        ("http://", "http://me:1#hunter2@"),
        ("redis://", "redis://me:hunter2?@"),
        ("redis://", "redis://me:1/hunter2@"),
    ],
    ids=lambda edit: edit[1].strip()[-32:],
)
def test_password_in_a_faulty_line_is_not_shown(refused, edit):
    assert "hunter2" not in refused(*edit)


def test_anchor_used_twice_prints_no_warning_that_quotes_its_line(loaded, recwarn):
    assert password(loaded(*with_property("&a hunter2"), "url: http", "url: &a http")) == "hunter2"
    assert not recwarn.list
