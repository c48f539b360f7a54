import json

import pytest


@pytest.fixture
def cluster(tmp_path):
    def write(**content):
        (tmp_path / "cluster.yaml").write_text(json.dumps(content))
        return f"--cluster {tmp_path / 'cluster.yaml'}"

    return write
