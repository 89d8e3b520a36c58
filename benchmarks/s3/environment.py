"""Confines the cloud clients of a process, and of its children, to one port on loopback."""

import base64
import functools
import json
import os
import secrets
import socket

REGION = "us-east-1"
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "BOTO_", "CLOUDSDK_", "GCE_", "GOOGLE_", "IDENTITY_", "MSI_")


@functools.cache
def confine_clients() -> socket.socket:
    """Replaces the user's cloud settings with static keys and an endpoint on loopback.

    A client that has no keys asks a metadata address for them, so all three clouds get some, and
    the metadata addresses lead to the endpoint too. Returns the socket that reserves the port,
    which refuses connections until a server listens there.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{reserved.getsockname()[1]}"
    endpoint, secret = f"http://{address}", secrets.token_hex(16)
    account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    account_key = json.dumps(account | {"gcs_base_url": endpoint, "disable_oauth": True})

    for name in [name for name in os.environ if name.upper().startswith(_CLOUD_PREFIXES)]:
        del os.environ[name]
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ.update(
        dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(filter(None, ["127.0.0.1", direct]))),
        AWS_ACCESS_KEY_ID="headrace-tests",
        AWS_SECRET_ACCESS_KEY=secret,
        AWS_ENDPOINT_URL=endpoint,
        AWS_ALLOW_HTTP="true",
        AWS_REGION=REGION,
        AWS_DEFAULT_REGION=REGION,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=endpoint,
        AWS_METADATA_ENDPOINT=endpoint,
        BOTO_CONFIG=os.devnull,
        AZURE_STORAGE_ACCOUNT_NAME="headrace",
        AZURE_STORAGE_ACCOUNT_KEY=base64.b64encode(secret.encode()).decode(),
        AZURE_STORAGE_ENDPOINT=endpoint,
        AZURE_ALLOW_HTTP="true",
        AZURE_MSI_ENDPOINT=endpoint,
        GOOGLE_SERVICE_ACCOUNT_KEY=account_key,
        GOOGLE_APPLICATION_CREDENTIALS=os.devnull,
        GOOGLE_ALLOW_HTTP="true",
        GCE_METADATA_HOST=address,
        GCE_METADATA_IP=address,
        GCE_METADATA_ROOT=address,
    )
    return reserved
