"""The requests that we make of a bucket, and its failures in plain words."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mcore_bridge.errors import StorageError, Unreachable
from mcore_bridge.storage.clouds import RETRY_SECONDS, client_of, cloud_of, without_secrets

Answer = TypeVar("Answer")
Bytes = bytes | memoryview

PART_BYTES = 8 << 20
MAX_COPY_BYTES = 5 << 30  # S3's limit for a copy within the store
_MAX_PARTS, _PIECE_BYTES = 10_000, 128 << 10
_MARK = "mcorebridgejob"  # Azure allows no hyphen in the name.
_PAUSES = (0.2, 1, 3)  # before each further try of a request that obstore does not repeat, such as a cut listing
_PASSING = ("RequestTimeout", "ConditionalRequestConflict", "NoSuchUpload", "IncompleteBody", "BadDigest")
# Azure answers these with 409 or 412 too, though no condition of ours has failed.
_HELD_BACK = r"Lease|BlobArchived|BlobBeingRehydrated|BlobImmutable|SnapshotsPresent"
_WRONG_REGION = r"AuthorizationHeaderMalformed|PermanentRedirect|IllegalLocationConstraint|redirect without LOCATION"


class Stored(NamedTuple):
    """One state of an object."""

    size: int
    etag: str
    modified: float
    generation: str | None = None
    mark: str | None = None  # which job wrote it; a listing does not tell


class Listing(NamedTuple):
    files: dict[str, Stored]
    folders: set[str]
    exists: bool


class Setback(Unreachable):
    """A failure that may pass, and at which obstore stopped with retries left."""


class NotAsExpected(Exception):
    """The object is missing, or is not in the state that the request was for."""


@dataclass(frozen=True)
class Bucket:
    url: str
    patient: bool = True

    def listing(self, key: str) -> Listing:
        found = self._ask(key, "listed", lambda store: store.list_with_delimiter(key or None), missing=False)
        below = f"{key}/" if key else ""
        folders = {name.removeprefix(below) for name in found["common_prefixes"] if name != key}
        # Consoles and mounts keep an empty object for a folder.
        files = {meta["path"].removeprefix(below): _stored(meta) for meta in found["objects"] if meta["path"] != key}
        exists = bool(not key or found["objects"] or found["common_prefixes"])
        return Listing({name: file for name, file in files.items() if name not in folders}, folders, exists)

    def head(self, key: str) -> Stored | None:
        with suppress(NotAsExpected):
            result = self._ask(key, "read", lambda store: store.get(key, options={"head": True}))
            return _stored(result.meta, result.attributes.get(_MARK))
        return None

    def get(self, key: str) -> tuple[bytes, Stored]:
        """All of a small object."""

        def request(store: Any) -> tuple[bytes, Stored]:
            stored = _stored((result := store.get(key)).meta)
            return bytes(result.bytes()), stored

        return self._ask(key, "read", request)

    def read_into(self, key: str, etag: str, start: int, buffer: memoryview) -> None:
        """Fill the buffer from that version of an object, which must be long enough."""
        target = np.frombuffer(buffer, np.uint8)  # numpy copies without the GIL.

        def request(store: Any) -> None:
            result, done = store.get(key, options={"if_match": etag, "range": (start, start + len(target))}), 0
            if (result.meta["e_tag"] or etag).strip('"') != etag.strip('"'):  # Not every store heeds the condition.
                raise NotAsExpected
            for piece in result.stream(_PIECE_BYTES):
                target[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
                done += len(piece)
            if done != len(target):
                raise ConnectionError("the answer was cut short")

        self._ask(key, "read", request, conditional=True)

    def put(
        self, key: str, data: bytes, mark: str | None = None, only_if: Stored | bool = True, kind: str = ""
    ) -> Stored:
        """Store a small object: in any case, only if it is absent (False), or only over that state of it."""
        mode: Any = "overwrite" if only_if else "create"
        if isinstance(only_if, Stored):
            mode = {"e_tag": only_if.etag} | ({"version": only_if.generation} if only_if.generation else {})
        attributes = {name: value for name, value in ((_MARK, mark), ("Content-Type", kind)) if value}
        options = {"mode": mode, "use_multipart": False, "attributes": attributes or None}
        result = self._ask(
            key,
            "written",
            lambda store: store.put(key, data, **options),
            missing=False,
            conditional=only_if is not True,
        )
        return Stored(len(data), result["e_tag"] or "", time.time(), result["version"], mark)

    def upload(self, key: str, size: int, blocks: Iterator[Bytes], mark: str, parallel: int) -> None:
        """Store a large object in parts. It appears whole, after the last block, or not at all.

        obstore keeps each block until it is sent, so none may be reused.
        """
        part = max(PART_BYTES, -(-size // (_MAX_PARTS << 20)) << 20)
        options = {"buffer_size": part, "max_concurrency": max(parallel * PART_BYTES // part, 1)}
        first: list[Bytes] = []
        while sum(map(len, first)) <= part and (block := next(blocks, None)) is not None:
            first.append(block)

        def begin(store: Any) -> Any:
            """The upload is made with its first part, and obstore does not repeat that if the answer is cut."""
            from obstore import open_writer

            writer = open_writer(store, key, attributes={_MARK: mark}, **options)  # type: ignore[arg-type]
            for block in first:
                writer.write(block)
            return writer

        writer = self._ask(key, "written", begin, missing=False)
        first.clear()
        try:
            for block in blocks:
                try:
                    writer.write(block)
                except Exception as error:
                    raise self._explained(error, key, "written") from None
        except BaseException as error:
            with suppress(Exception):
                writer.__exit__(type(error), error, None)  # This drops the parts.
            raise
        try:
            writer.close()
        except Exception as error:
            # The last request may have worked although its answer was lost. Its repeat then finds no such upload.
            now = self.head(key) if _status(error) in (None, 404) else None
            if not now or (now.size, now.mark) != (size, mark):
                raise self._explained(error, key, "written") from None

    def copy(self, key: str, to: str) -> None:
        self._ask(to, "written", lambda store: store.copy(key, to), missing=False)

    def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            self._ask(keys[0], "deleted", lambda store: store.delete(keys if keys[1:] else keys[0]))
        except NotAsExpected:  # Azure and Google tell of one that is gone already, and may not have gone on.
            for key in keys if keys[1:] else ():
                self.delete([key])

    def _ask(
        self, key: str, verb: str, request: Callable[[Any], Answer], missing: bool = True, conditional: bool = False
    ) -> Answer:
        """Make a request. Unless its object may be `missing`, a 404 means that the bucket is."""
        client = client_of(self.url, self.patient)
        pauses = iter(_PAUSES[: client.retries] if self.patient else ())
        while True:
            try:
                return request(client.store)
            except (NotAsExpected, TypeError):
                raise
            except Exception as error:
                status, code = _status(error), _code(error)
                is_absent = status == 404 and missing and code not in ("NoSuchBucket", "ContainerNotFound")
                if is_absent or (conditional and _failed_its_condition(error)):
                    raise NotAsExpected from None
                if not isinstance(failure := self._explained(error, key, verb), Setback):
                    raise failure from None
                if (pause := next(pauses, None)) is None:
                    raise Unreachable(str(failure)) from None  # For a Setback, a writer would start its file again.
            time.sleep(pause)

    def _explained(self, error: Exception, key: str, verb: str) -> StorageError:
        """obstore's text has the request's URL and the whole answer, either of which may hold a secret."""
        text, status, code = str(error), _status(error), _code(error)
        client, cloud = client_of(self.url, self.patient), cloud_of(self.url)
        at = f" at {client.endpoint}" if client.endpoint else ""
        if denied := re.search(r"failed for key (.*): Access Denied", text):  # one of several that were to be deleted
            key, status, code = denied[1], 403, "AccessDenied"
        lead = f"{self.url}/{key}".rstrip("/") + f" cannot be {verb}"
        answer = ", ".join(map(str, filter(None, (status, code))))
        if re.search(_WRONG_REGION, text):
            named = re.search(r"<Region>([\w-]+)</Region>|expecting '([\w-]+)'", text)
            right = f"to {named[1] or named[2]}" if named else "to the bucket's"
            return StorageError(f"{lead}: the bucket is in another region. Set AWS_REGION {right}.")
        if status == 404 and code in (None, "NoSuchBucket", "ContainerNotFound"):
            return StorageError(f"The bucket {self.url} does not exist{at}. Check its name, the account and endpoint.")
        if code == "RequestTimeTooSkewed":
            return StorageError(f"{lead}: this machine's clock differs too much from the store's. Set the clock.")
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken", "InvalidTokenId"):
            return StorageError(
                f"{lead}: access is denied{at} ({answer}). Check {cloud.credentials}, and that they allow it."
            )
        if status in (409, 412) and code not in _PASSING:
            return StorageError(
                f"{lead}: the store{at} refuses it ({answer}). It may be archived, leased or immutable, or have "
                "snapshots. Undo that, and try again."
            )
        if status and status < 500 and status not in (408, 429) and code not in _PASSING:
            return StorageError(f"{lead}: the store{at} refuses the request ({answer}). Check the name and endpoint.")
        cause = answer or _innermost_cause(text)
        if not status and re.search(r"(?i)illegal character|empty path segment", text):
            return StorageError(f"{lead}: a key there has a control character or two slashes in a row. Rename it.")
        if not status and re.search(r"(?i)token request|credential|certificate", text):
            return StorageError(f"{lead}: {cause}. Check the endpoint, and {cloud.credentials}.")
        return (Unreachable if _has_used_its_retries(text, client.retries) else Setback)(
            f"{lead}: the store{at} keeps failing ({cause}). Check the endpoint and the connection, and try again."
        )


def _stored(meta: Any, mark: str | None = None) -> Stored:
    return Stored(meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp(), meta["version"], mark)


def _failed_its_condition(error: Exception) -> bool:
    refused = _status(error) == 412 or type(error).__name__ in ("AlreadyExistsError", "PreconditionError")
    return refused and not re.match(_HELD_BACK, _code(error) or "")


def _has_used_its_retries(text: str, allowed: int) -> bool:
    """obstore also counts them when it stops early, as at a cut answer that follows a retry."""
    used, seconds = (re.search(pattern, text) for pattern in (r"after (\d+) retries", r" in ([\d.]+)s[ ,]"))
    return (int(used[1]) if used else 0) >= allowed or (seconds is not None and float(seconds[1]) > RETRY_SECONDS)


def _status(error: Exception) -> int | None:
    found = re.search(r"(?:status |\()code: (\d{3})", str(error))
    return int(found[1]) if found else 404 if isinstance(error, FileNotFoundError) else None


def _code(error: Exception) -> str | None:
    found = re.search(r"<Code>(\w{1,64})</Code>", str(error))
    return found[1] if found else None


def _innermost_cause(text: str) -> str:
    """Such as "Connection refused", which obstore has only in the details below its own sentence."""
    sentence, _, details = text.partition("\n\nDebug source:")
    named = re.findall(r'message: "([^"]+)"|\b(TimedOut|InvalidCertificate|IncompleteMessage)\b|"(dns error)"', details)
    cause = "".join(named[-1]) if named else sentence.partition("\n")[0].rpartition(" - ")[2]
    return without_secrets(cause)[:200].rstrip(". ")
