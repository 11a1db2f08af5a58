"""Uploads a finished folder to the hub."""

from pathlib import Path

from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.formats.huggingface.assets import ARGS, MANIFEST


def push_to_hub(folder: Path, files: list[str], repo_id: str) -> str:
    """Only the files that the conversion wrote. Returns the repository's address."""
    from huggingface_hub import HfApi

    # These two name paths on this machine.
    public = [name for name in files if name not in (ARGS, MANIFEST)]
    try:
        api = HfApi()
        repository = api.create_repo(repo_id, private=True, exist_ok=True)
        # Shards of an earlier upload would otherwise stay beside the new ones.
        stale = ["model.safetensors", "model-*-of-*.safetensors"]
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=public, delete_patterns=stale)
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        cause = first_line(error)
        raise BridgeError(
            f"{folder} is complete, but it could not be uploaded to {repo_id}: {cause} Check the name and your "
            f"token (`hf auth login`), then run `hf upload {repo_id} {folder}`."
        ) from error
    return str(repository)
