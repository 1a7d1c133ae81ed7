"""Where the service is and who we are, from the environment. A job never holds either."""

import logging
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from odps import accounts

from rec import RecError

_CHAIN_VARIABLES = ("CREDENTIALS_URI", "CREDENTIALS_FILE", "ECS_METADATA", "OIDC_TOKEN_FILE")
_SECRETS = ("access_id", "secret_access_key", "sts_token", "token")

# pyodps writes tokens and signed headers to this log.
logging.getLogger("odps.accounts").addFilter(lambda record: False)


@dataclass(frozen=True)
class Login:
    endpoint: str
    tunnel_endpoint: str | None
    account: Any = field(repr=False)

    def scrubbed(self, text: str) -> str:
        """The service quotes what it could not authenticate."""
        for name in _SECRETS:
            if secret := getattr(self.account, name, None):
                text = text.replace(secret, "***")
        return text


def find_login() -> Login:
    named = os.environ.get("ODPS_CONFIG_FILE_PATH")
    path = Path(named or "~/.odps_config.ini").expanduser()
    settings = _read(path) if named or path.is_file() else {}

    def setting(key: str, variable: str) -> str | None:
        in_file, in_environment = settings.get(key), os.environ.get(variable)
        return (in_file or in_environment if named else in_environment or in_file) or None

    # Left to itself, pyodps would call a public endpoint.
    endpoint = setting("end_point", "ODPS_ENDPOINT") or ""
    if not endpoint.startswith(("http://", "https://")) or "@" in endpoint:
        raise RecError(
            "the MaxCompute endpoint is not a plain http(s) URL"
            if endpoint
            else "no MaxCompute endpoint is set",
            remedy="Set ODPS_ENDPOINT, or ODPS_CONFIG_FILE_PATH to a file with an `end_point=` line.",
        )
    account = (None if named else _from_environment()) or _from_file(settings, path)
    return Login(endpoint, setting("tunnel_endpoint", "ODPS_TUNNEL_ENDPOINT"), account)


def _read(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise RecError(
            f"the MaxCompute settings cannot be read: {error.strerror}",
            where=str(path),
            remedy="Check ODPS_CONFIG_FILE_PATH.",
        ) from None
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def _from_file(settings: dict[str, str], path: Path) -> Any:
    if not (settings.get("access_id") and settings.get("access_key")):
        raise RecError(
            "no MaxCompute credentials are set",
            remedy=f"Put `access_id=` and `access_key=` lines in {path}. Without ODPS_CONFIG_FILE_PATH, "
            "you may instead set ALIBABA_CLOUD_ACCESS_KEY_ID and ALIBABA_CLOUD_ACCESS_KEY_SECRET.",
        )
    return _account(settings["access_id"], settings["access_key"], settings.get("sts_token"))


def _from_environment() -> Any:
    def variable(name: str) -> str:
        return os.environ.get(f"ALIBABA_CLOUD_{name}", "")

    if (key := variable("ACCESS_KEY_ID")) and (secret := variable("ACCESS_KEY_SECRET")):
        return _account(key, secret, variable("SECURITY_TOKEN"))
    if any(map(variable, _CHAIN_VARIABLES)):
        return accounts.CredentialProviderAccount(_provider(variable("CREDENTIALS_URI")))
    return accounts.from_environments()


def _account(key: str, secret: str, token: str | None) -> Any:
    return accounts.StsAccount(key, secret, token) if token else accounts.CloudAccount(key, secret)


class _Provider:
    """Temporary credentials, which their source renews shortly before they expire."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def get_credentials(self) -> Any:
        try:
            return self._source.get_credentials()
        except Exception as error:  # Its message may quote the reply, keys and all.
            raise ConnectionError(f"no credentials could be fetched ({type(error).__name__})") from None


@cache
def _provider(uri: str) -> _Provider:
    """One for the process, asked at once, so that forked workers inherit its answer."""
    try:
        from alibabacloud_credentials import provider
    except ImportError:
        raise RecError(
            "these ALIBABA_CLOUD_ variables need another package",
            remedy="Run `pip install 'rec-odps[credentials]'`.",
        ) from None
    # The default chain would try the instance's metadata before a URI that was named.
    found = _Provider(
        provider.URLCredentialsProvider(uri=uri) if uri else provider.DefaultCredentialsProvider()
    )
    try:
        found.get_credentials()
    except ConnectionError as error:
        raise RecError(str(error), remedy="Check the ALIBABA_CLOUD_ variables.") from None
    return found
