"""Makes obstore's client for a bucket, from the variables and profiles that each cloud's own tools read."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError, BrokenInstallation, StorageError, first_line

RETRIES = "MCORE_BRIDGE_RETRIES"
RETRY_SECONDS = 280  # No retry starts later than this, since a signature holds for five minutes.
_DEFAULT_RETRIES = 10
_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST", "HOME", RETRIES)
_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|KEY_BASE64|SECRET|TOKEN|CONNECTION_STRING)")
# obstore's own limit for a request is 30 s, in which a slow link does not carry all parts that share it.
_TIMEOUTS = {"timeout": "120s", "connect_timeout": "10s"}


class Client(NamedTuple):
    store: Any
    endpoint: str | None  # None for the cloud's own
    retries: int


class Cloud(NamedTuple):
    extra: str
    store_class: str
    credentials: str  # where they come from, for a message
    settings: Callable[[], dict[str, Any]]


def client_of(bucket_url: str, patient: bool = True) -> Client:
    """One that is not `patient` gives up at once, for tidying after a failure."""
    variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith(_PREFIXES)))
    return _client(bucket_url, patient, variables, os.getpid())


def cloud_of(bucket_url: str) -> Cloud:
    return _CLOUDS[bucket_url.partition(":")[0]]


def without_secrets(text: str) -> str:
    """Another library's words, less any URL's query or user, and the values of the credentials' variables."""
    for name, value in os.environ.items():
        if _SECRET.fullmatch(name) and len(value.strip()) > 3:
            text = text.replace(value.strip(), f"<{name}>")
    return re.sub(r"(\w://)(?:\S*@)?([^\s?]*)\S*", r"\1\2", text)


@lru_cache(maxsize=16)
def _client(bucket_url: str, patient: bool, *_state: object) -> Client:
    cloud = cloud_of(bucket_url)
    _require_package("obstore", bucket_url, cloud.extra)
    from obstore import store

    _require_single_lines()
    retries = _retries() if patient else 1
    policy = {
        "max_retries": retries,
        "retry_timeout": timedelta(seconds=RETRY_SECONDS),
        "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 4},
    }
    try:
        settings = cloud.settings()
        endpoint = _checked(settings.get("endpoint") or settings.get("base_url"))
        options = {**_TIMEOUTS, **({"allow_http": True} if endpoint and endpoint.startswith("http://") else {})}
        options |= settings.pop("client_options", {})
        given = {name: value for name, value in settings.items() if value}
        made = getattr(store, cloud.store_class)(
            bucket_url.partition("://")[2], client_options=options, retry_config=policy, **given
        )
    except (BridgeError, StorageError):
        raise
    except Exception as error:  # boto3 and obstore each have many kinds.
        cause = without_secrets(first_line(error)).rstrip(".")
        raise StorageError(f"{bucket_url} cannot be opened: {cause}. Check {cloud.credentials}.") from None
    return Client(made, endpoint, retries)


def _require_package(name: str, needed_for: str, extra: str) -> None:
    if find_spec(name) is None:
        raise BrokenInstallation(
            f"{needed_for} needs {name}, which the extra `{extra}` installs. In mcore-bridge's folder, run: "
            f"pip install '.[{extra}]'"
        )


def _require_single_lines() -> None:
    """A Kubernetes secret that was made with `echo` ends in a line break, on which obstore panics."""
    for name, value in os.environ.items():
        is_header = _SECRET.fullmatch(name) or name in ("AWS_REGION", "AWS_DEFAULT_REGION")
        if is_header and name != "GOOGLE_SERVICE_ACCOUNT_KEY" and not value.isprintable():
            raise StorageError(f"{name} holds a line break or another control character. Remove it.")


def _retries() -> int:
    text = os.environ.get(RETRIES, str(_DEFAULT_RETRIES))
    if not re.fullmatch(r"\d{1,6}", text):
        raise BridgeError(f"{RETRIES} is {text!r}, but it must be a whole number below a million.")
    return int(text)


def _checked(endpoint: str | None) -> str | None:
    if endpoint and not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", endpoint):
        raise StorageError("The object store's endpoint is not of the form https://HOST or http://HOST:PORT. Mend it.")
    return endpoint


def _first_of(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _s3_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "endpoint": _first_of("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": _first_of("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    authority = _first_of("AWS_CA_BUNDLE")
    is_settled = _is_set("AWS_SKIP_SIGNATURE") or all(map(os.environ.get, _AWS_KEYS))
    has_profiles = os.path.exists(os.path.expanduser(_first_of("AWS_CONFIG_FILE") or "~/.aws/config"))
    # With keys in the variables, only a profile's region and endpoint are worth the import of boto3.
    if not is_settled or (has_profiles and not all(settings.values()) and find_spec("boto3")):
        _require_package("boto3", "An s3:// URL without AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "s3")
        import boto3
        import botocore.session

        core = botocore.session.Session()
        session, profile = boto3.Session(botocore_session=core), core.get_scoped_config()
        service = core.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
        settings["endpoint"] = settings["endpoint"] or service.get("endpoint_url") or profile.get("endpoint_url")
        settings["region"] = settings["region"] or session.region_name
        authority = authority or profile.get("ca_bundle")
        if not is_settled:
            settings["credential_provider"] = _provider_of(session)
    if authority and not os.path.isfile(os.path.expanduser(authority)):
        raise StorageError(f"{authority} does not exist. AWS_CA_BUNDLE, or a profile's ca_bundle, names it.")
    if authority:
        with open(os.path.expanduser(authority), "rb") as file:
            settings["client_options"] = {"root_certificate": file.read()}
    return settings


def _provider_of(session: Any) -> Any:
    """boto3 finds profiles, single sign-on, and the roles of pods and instances."""
    from obstore.auth.boto3 import Boto3CredentialProvider

    if session.get_credentials() is None:
        raise StorageError(
            f"No credentials for S3 were found. Set {_CLOUDS['s3'].credentials}; for a public bucket, set "
            "AWS_SKIP_SIGNATURE=true."
        )
    # boto3 renews them ten minutes before they end, at the latest.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
    provider.config = {}
    return provider


def _gcs_settings() -> dict[str, Any]:
    emulator = _first_of("STORAGE_EMULATOR_HOST")
    emulator = emulator if not emulator or "://" in emulator else f"http://{emulator}"
    settings: dict[str, Any] = {"base_url": _first_of("GOOGLE_BASE_URL") or emulator}
    if emulator or _is_set("GOOGLE_SKIP_SIGNATURE"):
        # obstore signs a write all the same, and without a token would ask Google's metadata service for one.
        settings |= {"skip_signature": True, "bearer_token": "none"}
    return settings


def _azure_settings() -> dict[str, Any]:
    """obstore reads variables of its own. These are the ones of `az` and of Azure's SDK."""
    pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {key.strip().lower(): value.strip() for key, _, value in pairs}
    account = fields.get("accountname") or _first_of("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    endpoint = fields.get("blobendpoint") or _first_of("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    if not endpoint and account and (suffix := fields.get("endpointsuffix")):
        endpoint = f"{fields.get('defaultendpointsprotocol', 'https')}://{account}.blob.{suffix}"
    if not account and (host := re.match(r"https://(\w+)\.blob\.", endpoint or "")):
        account = host[1]
    if not account:
        raise StorageError(
            "An az:// URL names a container, and no variable names its storage account. Set "
            f"{_CLOUDS['az'].credentials}."
        )
    return {
        "account_name": account,
        "account_key": fields.get("accountkey") or _first_of("AZURE_STORAGE_KEY"),
        "sas_key": fields.get("sharedaccesssignature"),
        "endpoint": endpoint and endpoint.rstrip("/"),
    }


_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_CLOUDS = {
    "s3": Cloud("s3", "S3Store", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", _s3_settings),
    "gs": Cloud("gcs", "GCSStore", "GOOGLE_APPLICATION_CREDENTIALS, or gcloud's default credentials", _gcs_settings),
    "az": Cloud(
        "azure",
        "AzureStore",
        "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN",
        _azure_settings,
    ),
}
