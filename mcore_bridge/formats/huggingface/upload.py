"""Uploads a finished folder to the hub, in one commit that replaces the repository's model."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, first_line, some_of
from mcore_bridge.formats import contents
from mcore_bridge.formats.contents import Replacement
from mcore_bridge.formats.huggingface import assets
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.storage.bucket_path import in_bucket

_LOCAL = (assets.ARGS, MANIFEST)  # These name paths on this machine.
_PAUSES = (1, 5, 30)  # seconds before each further attempt, if the hub itself has failed
_CHECK_TOKEN = "Check the name, and that your token may write (`hf auth login`, or HF_TOKEN)."


@dataclass(frozen=True)
class Push:
    repo_id: str
    exist_ok: bool

    def rehearse(self, files: Collection[str], may_create: bool) -> Replacement:
        """Try the token and look at the repository, before any time is spent on converting."""
        from huggingface_hub import CommitOperationAdd, HfApi, errors

        api = HfApi()
        with _explained(f"{self.repo_id} cannot be pushed to", _CHECK_TOKEN):
            if may_create:
                api.create_repo(self.repo_id, private=True, exist_ok=True)
            try:
                replacement = self._replacement(api, files)
            except errors.RepositoryNotFoundError:
                if may_create:
                    raise
                api.whoami()
                return Replacement(None)
            # Of an empty file it only asks how it would be stored, which takes the right to write.
            trials = [CommitOperationAdd(name, b"") for name in _pushed(files)]
            api.preupload_lfs_files(self.repo_id, trials)
        if ignored := [trial.path_in_repo for trial in trials if getattr(trial, "_should_ignore", False)]:
            raise BridgeError(
                f"The .gitignore of {self.repo_id} matches {some_of(ignored, 3)}, which the hub would leave out. "
                "Mend that file, or push to another repository."
            )
        return replacement

    def upload(self, folder: Path, files: Collection[str]) -> tuple[str, Replacement]:
        """Returns the repository's address, and what was replaced in it."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api = HfApi()
        paths = {name: folder / name for name in _pushed(files)}
        additions = [CommitOperationAdd(n, path.open("rb") if in_bucket(path) else path) for n, path in paths.items()]

        def commit() -> Replacement:
            replacement = self._replacement(api, files)
            deletions = [CommitOperationDelete(name, is_folder=False) for name in replacement.removed]
            api.create_commit(self.repo_id, [*deletions, *additions], commit_message="Upload with mcore-bridge")
            if lacking := sorted(paths.keys() - set(api.list_repo_files(self.repo_id))):
                raise BridgeError(
                    f"The hub has left {some_of(lacking, 3)} out of {self.repo_id}, as it does with what a .gitignore "
                    "matches. Mend that file and push again. The repository's history has the earlier model."
                )
            return replacement

        way_out = "Run the same command again: it finds the output, and only uploads it."
        with _explained(f"{folder} is complete, but it could not be uploaded to {self.repo_id}", way_out):
            for pause in _PAUSES:
                try:
                    return f"{api.endpoint}/{self.repo_id}", commit()
                except Exception as error:
                    if getattr(getattr(error, "response", None), "status_code", 0) not in (429, 500, 502, 503, 504):
                        raise
                time.sleep(pause)
            return f"{api.endpoint}/{self.repo_id}", commit()

    def _replacement(self, api: Any, files: Collection[str]) -> Replacement:
        """What a push replaces.

        Unlike in a folder, what would change the loaded model goes too: the history keeps it.
        """
        present, new = api.list_repo_files(self.repo_id), _pushed(files)
        coming = {kind.title for kind in contents.KINDS if kind.is_in(new)}
        others = [kind for kind in contents.whole_kinds(present) if kind.title not in coming]
        displaced = {name for kind in others if kind.is_in(present) for name in kind.files_in(present)}
        spent = {*displaced, *(name for name in present if name in _LOCAL)}
        replacement = contents.plan_replacement(self.repo_id, present, new, spent)
        if displaced and not self.exist_ok:
            raise BridgeError(
                f"{self.repo_id} holds another kind of model than this output ({some_of(sorted(displaced), 3)}). "
                "Push to another repository, or pass --exist_ok to delete that model from it."
            )
        # No weights go but the model's, and no tokenizer unless another comes.
        kept = [*contents.OTHER_WEIGHTS, *(assets.TOKENIZER if _has_tokenizer(present) > _has_tokenizer(new) else ())]
        staying = [n for n in replacement.leftovers if assets.matches(n, kept) and not contents.PEFT.is_in([n])]
        removed = sorted({*replacement.removed, *replacement.leftovers}.difference(staying))
        return replace(replacement, removed=removed, leftovers=staying)


def _pushed(files: Collection[str]) -> list[str]:
    return [name for name in files if name not in _LOCAL]


def _has_tokenizer(names: Collection[str]) -> bool:
    return any(name.startswith("tokenizer") for name in names)


@contextmanager
def _explained(failure: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        raise BridgeError(f"{failure}: {first_line(error).rstrip('.')}. {way_out}") from error
