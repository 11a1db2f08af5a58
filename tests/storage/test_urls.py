"""What needs no server: URLs, settings, and the planning of requests."""

import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcore_bridge import BridgeError, ExportArguments
from mcore_bridge.formats.paths import absolute
from mcore_bridge.storage import clouds
from mcore_bridge.storage.reading import Extent, merged


@pytest.mark.parametrize("name", ["s3://b/a/c", "S3://b//a/./x/../c/", Path("s3://b/a/c")])
def test_one_place_has_one_name(name):
    assert str(absolute(name)) == "s3://b/a/c"


@pytest.mark.parametrize(
    ("url", "saying"),
    [
        ("s3://", "names no bucket"),
        ("s3:///model", "names no bucket"),
        ("gs://b/..", "out of its bucket"),
        ("s3://key:hunter2@b/model", "credentials"),
        (" s3://b/hunter2", "a blank before it"),
        ("az://c/model?sv=1&sig=hunter2", "credentials"),
        ("https://account.blob.core.windows.net/c?sig=hunter2", "https:// is not supported"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(cli, tiny, url, saying):
    for words in (("convert", url), ("convert", tiny("llama"), url), ("inspect", url, "--json")):
        outcome = cli.refuses(*words, saying=saying)
        assert "hunter2" not in outcome.out + outcome.err


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure")])
def test_without_obstore_the_error_names_the_extra(cli, tiny, monkeypatch, scheme, extra):
    monkeypatch.setitem(sys.modules, "obstore", None)
    cli.refuses("inspect", f"{scheme}://unopened/model", saying=f"pip install '.[{extra}]'")
    with pytest.raises(BridgeError, match=f"extra `{extra}`"):
        ExportArguments(model=tiny("llama"), output_dir=f"{scheme}://unopened/out")


@pytest.mark.parametrize(
    ("name", "value", "saying"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2\n", "AWS_SECRET_ACCESS_KEY holds a line break"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "not of the form https://HOST"),
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:1", "not of the form https://HOST"),
        ("AWS_ACCESS_KEY_ID", "", "No credentials for S3"),
        ("MCORE_BRIDGE_RETRIES", "few", "whole number"),
        ("MCORE_BRIDGE_RETRIES", "9" * 30, "below a million"),
        ("MCORE_BRIDGE_RETRIES", "1", "keeps failing (Connection refused)"),
    ],
)
def test_a_bad_setting_is_one_line(cli, monkeypatch, name, value, saying):
    monkeypatch.setenv(name, value)
    told = cli.refuses("inspect", "s3://bucket/model", saying=saying).err
    assert "hunter2" not in told and told.count("\n") == 1


def test_another_librarys_words_lose_their_secrets(cli, monkeypatch):
    cli.refuses("inspect", "a", "--bad", "s3://key:hunter2@b/x?sig=hunter2", saying="--bad s3://b/x. See")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    text = clouds.without_secrets("GET https://me:pass@host/a?sig=abc failed for hunter2")
    assert text == "GET https://host/a failed for <AWS_SESSION_TOKEN>"


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 200), st.integers(1, 30))), st.integers(0, 50))
def test_merged_extents_hold_the_same_bytes_and_few_more(wanted, spare):
    extents = [Extent(Path(name), start, start + size) for name, start, size in wanted]
    asked, got = (
        [(path, at) for path, *span in own for at in range(*span)] for own in (extents, merged(extents, spare))
    )
    assert len(got) == len(set(got)) and set(asked) <= set(got) and len(got) <= len(set(asked)) + spare
