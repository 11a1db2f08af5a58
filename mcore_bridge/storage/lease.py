"""A lock that is an object in a bucket. Its holder renews it, so that it ends when the holder is killed."""

import json
import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from mcore_bridge.errors import StorageError
from mcore_bridge.storage.bucket import Bucket, NotAsExpected, Stored

FORMAT_VERSION = 1
_RENEWAL_SECONDS, _LEASE_SECONDS, _POLL_SECONDS = 2, 15, 0.5


class Lease:
    """No clocks are compared: a lock has run out once it has been watched for its whole term without a change."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self._token = bucket, key, uuid.uuid4().hex
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renewer": None}

    def take(self) -> bool:
        """False if a live run holds it."""
        if self.is_taken:
            return True
        stored = self._write(over=False)
        if stored is None:
            holder, found = self._read(self._bucket)
            if found and not _has_ended(holder) and not self._runs_out(found):
                return False
            if (stored := self._write(over=self._read_again(found))) is None:
                return False
        over = threading.Event()
        self._renewer = threading.Thread(target=self._renew, args=(stored, over), daemon=True), over
        self._renewer[0].start()
        return True

    @property
    def is_taken(self) -> bool:
        return self._renewer is not None

    def is_ours(self) -> bool:
        return self.is_held_by(self._read(self._bucket)[0])

    def is_held_by(self, holder: dict[str, Any]) -> bool:
        return holder.get("token") == self._token

    def give_up(self, along: Sequence[str] = ()) -> None:
        """If the store fails now, the lock is left to run out."""
        if self._renewer is None:
            return
        (thread, over), self._renewer = self._renewer, None
        over.set()
        thread.join()
        bucket = self._bucket if along else replace(self._bucket, patient=False)
        with suppress(StorageError):
            if self.is_held_by(self._read(bucket)[0]):
                bucket.delete([*along, self._key])

    def _read(self, bucket: Bucket) -> tuple[dict[str, Any], Stored | None]:
        try:
            data, stored = bucket.get(self._key)
        except NotAsExpected:
            return {}, None
        with suppress(ValueError, TypeError):
            return dict(json.loads(data)), stored
        return {}, stored

    def _read_again(self, found: Stored | None) -> Stored | bool:
        """The condition for taking it over. Its holder may have just given it up."""
        return found if found and self._bucket.head(self._key) else False

    def _write(self, over: Stored | bool, bucket: Bucket | None = None) -> Stored | None:
        """None if the condition fails. That may also be the answer to the repeat of a request that has worked."""
        holder = {"format_version": FORMAT_VERSION, "token": self._token, "renewal": uuid.uuid4().hex, **_process()}
        bucket = bucket or self._bucket
        with suppress(NotAsExpected):
            return bucket.put(self._key, json.dumps(holder).encode(), only_if=over)
        holder, stored = self._read(bucket)
        return stored if self.is_held_by(holder) else None

    def _runs_out(self, found: Stored) -> bool:
        deadline = time.monotonic() + _LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := self._bucket.head(self._key)) is None or now.etag != found.etag:
                return now is None
        return True

    def _renew(self, stored: Stored | None, over: threading.Event) -> None:
        bucket = replace(self._bucket, patient=False)
        while stored and not over.wait(_RENEWAL_SECONDS):
            with suppress(StorageError):
                # MinIO lets a condition pass if the object is gone, which would give a stalled run its lock back.
                stored = self._write(stored, bucket) if bucket.head(self._key) else None


def _process() -> dict[str, Any]:
    """What tells this process from all others. On the same machine, its end can then be seen without waiting."""
    with suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
        return {"machine": machine, "process": os.getpid()}
    return {}


def _has_ended(holder: dict[str, Any]) -> bool:
    if "machine" not in holder or holder["machine"] != _process().get("machine"):
        return False
    try:
        return bool(psutil.Process(holder["process"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
