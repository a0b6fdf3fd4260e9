"""The credentials, region and endpoint for S3, from wherever the `aws` command would take them."""

import datetime
import os
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

_CREDENTIALS_LAST = datetime.timedelta(minutes=10)
"""boto3 hands out credentials until only this much of their life is left."""


class CredentialsError(Exception):
    """No credentials can be had. The text says why."""


def store_arguments() -> dict[str, Any]:
    """Return the arguments for obstore's store. Its provider renews credentials that expire."""
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)  # boto3 reads only AWS_DEFAULT_REGION
        if session.get_credentials() is None:
            raise CredentialsError("no credentials were found")
        provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_LAST)
        provider()  # so that a login that has expired shows here, with boto3's own words
        endpoint = _configured_endpoint(session)
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, OSError) as error:
        raise CredentialsError(f"the credentials could not be read ({error})") from None

    arguments: dict[str, Any] = {"credential_provider": provider}
    if endpoint:
        arguments["endpoint"] = endpoint
    return arguments


def _configured_endpoint(session: Any) -> str | None:
    """Return the endpoint that a variable or the profile names. Amazon's own is left to obstore."""
    endpoint: str = session.client("s3").meta.endpoint_url
    ignoring = botocore.config.Config(ignore_configured_endpoint_urls=True)
    if endpoint == session.client("s3", config=ignoring).meta.endpoint_url:
        return None
    return endpoint
