"""The command that installs a plugin of hookfit's own repository.

`first_party.json` lists each folder under `plugins/` with its plugins, and
`first_party_commands.json` with its subcommands. They serve only this message: the engine treats
those plugins like any other.
"""

import json
import shlex
from importlib import metadata, resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname


def first_party_folders(listing: str = "first_party.json") -> dict[str, str]:
    """The folder under `plugins/` for each name in the listing."""
    listed = json.loads(resources.files(__package__).joinpath(listing).read_bytes())
    return {name: folder for folder, names in listed.items() for name in names}


def install_command(folder: str) -> str:
    """A pip command that takes the plugin from where the core came from, so the two match."""
    origin = _origin()
    if "vcs_info" in origin:
        commit = origin["vcs_info"]["commit_id"]
        return f'pip install "git+{origin["url"]}@{commit}#subdirectory=plugins/{folder}"'
    if origin.get("url", "").startswith("file:"):
        core = Path(url2pathname(urlsplit(origin["url"]).path))
        wheel = core.with_name(core.name.replace("hookfit-", f"hookfit_{folder}-", 1))
        source = wheel if core.suffix == ".whl" else core / "plugins" / folder
        if source.exists():
            return f"pip install {shlex.quote(str(source))}"
    return f"pip install ./plugins/{folder}  # in a clone of hookfit"


def _origin() -> dict[str, Any]:
    """What the installer noted of the core's source, in the format of PEP 610."""
    for distribution in metadata.distributions(name="hookfit"):
        origin: dict[str, Any] = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin
    return {}
