"""Azure's paths against its emulator Azurite, and Google's against MinIO, which speaks the same XML protocol."""

import base64
import hmac
import json
import shutil
from email.utils import formatdate
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest

from tests.support import servers
from tests.support.buckets import set_cloud_variables
from tests.support.models import assert_same_bits

pytestmark = pytest.mark.slow


def put_to_azure(endpoint, path, query, **more):
    """For what obstore cannot do, such as making a container."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    headers = dict(sorted((headers | {f"x-ms-{key.replace('_', '-')}": value for key, value in more.items()}).items()))
    resource = f"/{servers.AZURE_ACCOUNT}{urlsplit(endpoint).path}/{path}\n{query.replace('=', ':')}"
    text = "PUT" + "\n" * 12 + "".join(f"{key}:{value}\n" for key, value in headers.items()) + resource
    signature = base64.b64encode(hmac.digest(servers.SECRET.encode(), text.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {servers.AZURE_ACCOUNT}:{signature}"
    urlopen(Request(f"{endpoint}/{path}?{query}", headers=headers, method="PUT"), timeout=30).close()


def there_and_back(cli, home, large, tiny, tmp_path):
    cli.ok("convert", tiny("llama"), f"{home}/mcore")
    cli.refuses("convert", large, f"{home}/mcore", saying="--exist_ok")
    cli.ok("convert", large, f"{home}/mcore", "--exist_ok")
    cli.ok("convert", f"{home}/mcore", f"{home}/a b/hf")
    cli.ok("verify", f"{home}/mcore"), cli.ok("verify", f"{home}/a b/hf")
    assert not cli.ok("convert", f"{home}/a b/hf", tmp_path / "back", "--to_hf", "--json").json["left_out"]
    assert_same_bits(tmp_path / "back", large)


def test_azure(cli, large, tiny, tmp_path, monkeypatch):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs azurite-blob on the PATH; .ci/servers installs it")
    with servers.azurite() as endpoint:
        put_to_azure(endpoint, "models", "restype=container")
        set_cloud_variables(monkeypatch, servers.azure_variables(endpoint))
        there_and_back(cli, "az://models", large, tiny, tmp_path)
        cli.refuses("inspect", "az://absent/hf", saying="The bucket az://absent does not exist")
        for name, file, query, headers in (
            ("archived", "model.safetensors", "comp=tier", {"access_tier": "Archive"}),
            ("leased", "model.safetensors", "comp=lease", {"lease_action": "acquire", "lease_duration": "-1"}),
            ("snapshots", "config.json", "comp=snapshot", {}),
        ):
            cli.ok("convert", tiny("llama"), place := f"az://models/{name}", "--to_hf")
            put_to_azure(endpoint, f"models/{name}/{file}", query, **headers)
            pair = (place, tmp_path / "never") if name == "archived" else (tiny("qwen3"), place)
            cli.refuses("convert", *pair, "--to_hf", "--exist_ok", saying="archived, leased or immutable")
        account = {"AZURE_STORAGE_ACCOUNT": servers.AZURE_ACCOUNT, "AZURE_STORAGE_ENDPOINT": endpoint}
        set_cloud_variables(monkeypatch, account | {"AZURE_STORAGE_KEY": servers.AZURE_KEY})
        cli.ok("inspect", "az://models/mcore")
        set_cloud_variables(monkeypatch, account | {"AZURE_STORAGE_SAS_TOKEN": "sv=2023-11-03&sp=r&sig=hunter2"})
        assert "hunter2" not in cli.refuses("inspect", "az://models/mcore", saying="access is denied").err


def test_google(cli, bucket, proxy, large, tmp_path, monkeypatch):
    """MinIO ignores Google's own headers, which a write needs, so only the reading runs."""
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    allowed["Resource"] = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    )
    source = bucket.upload(large, "hf").replace("s3:", "gs:")
    set_cloud_variables(monkeypatch, {"STORAGE_EMULATOR_HOST": f"127.0.0.1:{proxy.server_port}"})
    cli.ok("convert", source, tmp_path / "hf", "--to_hf")
    assert_same_bits(tmp_path / "hf", large)
    cli.refuses("convert", source, f"{source}-out", saying="lock cannot be written")
    assert proxy.requests[-1].headers["Authorization"] == "Bearer none"  # No token was looked for.
