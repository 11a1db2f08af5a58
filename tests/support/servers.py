"""Real object stores on the loopback interface. Each yields the variables that lead a client to it and nowhere else."""

import base64
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

KEY, SECRET = "bridge-test-key", "bridge-test-secret-0123456789"
AZURE_ACCOUNT, AZURE_KEY = "bridgetests", base64.b64encode(SECRET.encode()).decode()
CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST", "RCLONE_", "S3_ENDPOINT_URL")

CLOSED = "127.0.0.1:1"
NO_METADATA_SERVICE = {
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), CLOSED),
    **dict.fromkeys(("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"), f"http://{CLOSED}"),
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def s3_variables(endpoint):
    """For mcore-bridge and boto3, for s5cmd, and for rclone's remote `minio:`."""
    rclone = {
        "TYPE": "s3",
        "PROVIDER": "Minio",
        "ENDPOINT": endpoint,
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
    }
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "S3_ENDPOINT_URL": endpoint,
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "RCLONE_CONFIG"), os.devnull),
        **{f"RCLONE_CONFIG_MINIO_{name}": value for name, value in rclone.items()},
    }


def azure_variables(endpoint):
    fields = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={endpoint}"
    return {"AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{fields};"}


@contextmanager
def running(command, is_ready, variables=None):
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | (variables or {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 60
        while True:
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            with suppress(OSError):
                if is_ready():
                    break
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def minio(folder):
    """Yields its endpoint."""
    address = f"127.0.0.1:{free_port()}"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"), "off")
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    with running(
        command, lambda: urlopen(f"http://{address}/minio/health/cluster", timeout=5).close() or True, settings
    ):
        yield f"http://{address}"


@contextmanager
def azurite():
    """Yields its account's endpoint."""
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    accounts = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    with running(command, lambda: socket.create_connection(("127.0.0.1", port)).close() or True, accounts):
        yield f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"


@contextmanager
def mounted(command, point):
    """A FUSE program that stays in the foreground."""
    point.mkdir(exist_ok=True)
    with running(command, lambda: os.path.ismount(point)):
        try:
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)
