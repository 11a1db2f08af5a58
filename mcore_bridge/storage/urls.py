"""The URLs of buckets."""

import re

from mcore_bridge.errors import BridgeError

SCHEMES = ("s3", "gs", "az")
# One slash is enough, since `Path` drops the second.
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)


def is_url(name: object) -> bool:
    return _URL.match(str(name)) is not None


def split_url(url: str, what: str = "A path") -> tuple[str, tuple[str, ...]]:
    """The bucket's own URL, and the parts of the key. A URL that may hold a secret is refused without being quoted."""
    match = _URL.match(url)
    assert match is not None
    scheme, rest = match[1].lower(), match[2]
    if scheme not in SCHEMES:
        raise BridgeError(
            f"{what} is a URL, and {scheme}:// is not supported. Give a path, or a URL that begins with s3://, gs:// "
            "or az://; a model on the hub is named owner/name."
        )
    bucket, *names = rest.split("/")
    if re.search(r"[:@]", bucket) or re.search(r"\?.*=", rest):
        raise BridgeError(
            f"{what} is a URL with credentials, a port or a query. Write it as {scheme}://BUCKET/FOLDER, and give "
            "the keys and the endpoint in the cloud's environment variables."
        )
    if not re.fullmatch(r"[\w$][\w.-]*", bucket, re.ASCII):
        raise BridgeError(f"{what} is {url!r}, which names no bucket. Is a shell variable unset?")
    if not rest.isprintable():
        raise BridgeError(f"{what} is {url!r}, and a key cannot hold control characters. Remove them.")
    parts: list[str] = []
    for name in (name for name in names if name not in ("", ".")):
        if name == ".." and not parts:
            raise BridgeError(f"{what} is {url}, which leads out of its bucket. Check the path.")
        parts = parts[:-1] if name == ".." else [*parts, name]
    return f"{scheme}://{bucket}", tuple(parts)
