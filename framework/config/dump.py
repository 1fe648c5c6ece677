"""Writes a config as YAML that reads back to the same values."""

from typing import Any

import yaml

from framework.config.values import guess
from framework.config.yaml_text import Text


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes the strings that YAML leaves bare but `guess` would convert, such as `1e3` and `None`."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if guess(Text(text)) == text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(config: dict[str, Any], **options: Any) -> str:
    return yaml.dump(config, Dumper=_Dumper, **{"sort_keys": False, "allow_unicode": True, **options})
