import json

import pytest

from tests.sources.configs import LLAMA


@pytest.fixture
def folder(tmp_path):
    """Writes a folder of JSON files, by default a small Llama's config with these changes."""

    def write(files=None, **changes):
        for name, content in ({"config.json": LLAMA | changes} if files is None else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write
