"""Finding and reading the file that holds a chat template."""

from collections.abc import Sequence
from pathlib import Path

from dspine_runtime.utils.errors import CheckpointError
from dspine_runtime.utils.json_config import Settings


def find_template(folders: Sequence[Path]) -> Path | None:
    """Return the file with the template of the first folder that has one."""
    for folder in folders:
        if (folder / "chat_template.jinja").exists():
            return folder / "chat_template.jinja"
        if "chat_template" in Settings.read(folder / "tokenizer_config.json", optional=True):
            return folder / "tokenizer_config.json"
    return None


def read_template(path: Path) -> str:
    """Return the Jinja source in a text file, or under the key `chat_template` of a JSON file."""
    if path.suffix == ".json":
        return _template_in(Settings.read(path))
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def _template_in(settings: Settings) -> str:
    named = settings.values.get("chat_template")
    if not isinstance(named, list):
        return settings.get("chat_template", str)
    for entry in named:
        if isinstance(entry, dict) and entry.get("name") == "default":
            return settings.with_values(entry).get("template", str)
    settings.refuse("chat_template", "lists no template named default")
