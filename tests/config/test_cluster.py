import re

import pytest

from heteps.config.cluster import Cluster, WorkerGroup, load
from heteps.errors import HetepsError

LAB = """\
name: lab
servers:
  beside-gpu: {replicas: 3, cpu: 14, memory: 46Gi, bandwidth: 25Gbit}
  cpu-node:   {replicas: 5, cpu: 16, memory: 32Gi, bandwidth: 10Gbit}   # also: share, gpu, node_selector, affinity
workers:
  new: {replicas: 2, gpu: 1, batch_size: 80}      # or speed: 10, or neither
  old: {batch_size: 40}                           # also: cpu, memory, max_batch_size, accelerators, env
"""
SPELLINGS = """\
servers:
  no: {gpu: 1, beside: 010, share: 0.5, cpu: 500m, memory: 100B, node_selector: {fast: yes}, affinity: {zones: [a, b]}}
workers:
  010: {speed: 1e-3, max_batch_size: 9, accelerators: {tpu: 2}, env: {A: 1.10, B: off, C: "", D: null}}
"""
ALIAS_BOMB = "servers:\n  s:\n    affinity:\n      a0: &a0 [x, x]\n" + "".join(
    f"      a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "lab.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path)

    return read


def test_groups_become_named_members(read):
    cluster = read(LAB)
    assert cluster.name == "lab"
    assert [(name, g.cpu, g.memory, g.bandwidth) for name, g in cluster.server_members.items()] == [
        *((f"beside-gpu-{n}", 14, 46 << 30, 25e9) for n in range(3)),
        *((f"cpu-node-{n}", 16, 32 << 30, 10e9) for n in range(5)),
    ]
    workers = {name: (group.gpu, group.batch_size) for name, group in cluster.worker_members.items()}
    assert workers == {"new-0": (1, 80), "new-1": (1, 80), "old-0": (0, 40)}


@pytest.mark.parametrize("text", [LAB, SPELLINGS, "servers: {s: {}}"])
def test_a_cluster_survives_being_written(read, text):
    assert read(read(text).to_yaml()) == read(text)


@pytest.mark.parametrize("counts", [(1, 1), (2, 1), (2, 3)])
def test_a_cluster_of_counts_survives_being_written(read, counts):
    assert read(Cluster.of(*counts).to_yaml()) == Cluster.of(*counts)


@pytest.mark.parametrize(
    "saved",
    [
        LAB.encode("utf-8-sig"),
        LAB.encode("utf-16"),
        LAB.replace("\n", "\r\n"),
        LAB.rstrip(),
        f"# Zoë's lab\n---\n{LAB}\n\n...\n",
        LAB.replace("46Gi", "'46 GiB'").replace("replicas: 3", 'replicas: "3"'),
    ],
    ids=["bom", "utf-16", "crlf", "no-last-newline", "markers", "quoted"],
)
def test_a_file_means_the_same_however_it_is_saved(read, saved):
    assert read(saved) == read(LAB)


def test_names_and_variables_keep_their_spelling(read):
    cluster = read(SPELLINGS)
    assert [(name, g.gpu, g.beside) for name, g in cluster.server_members.items()] == [("no-0", 1, "010")]
    assert cluster.worker_members["010-0"].env == {"A": "1.10", "B": "off", "C": "", "D": "null"}


@pytest.mark.parametrize("nothing", ["", "~", "null"])
def test_an_empty_value_is_the_same_as_none(read, nothing):
    keys = "".join(f"    {key}: {nothing}\n" for key in WorkerGroup.model_fields)
    text = f"name: {nothing}\nservers:\n  server: {nothing}\nworkers:\n  worker:\n{keys}"
    assert read(text) == Cluster.of()


def test_between_braces_a_value_may_be_empty_or_quote_its_commas(read):
    cluster = read('servers: {a, b}\nworkers: {w: {replicas: 2, cpu: , env: {A: "0,1", B: }}}')
    assert (list(cluster.servers), cluster.workers["w"].env) == (["a", "b"], {"A": "0,1", "B": ""})


def test_merged_keys_yield_to_own_keys_and_earlier_merges(read):
    text = "servers:\n  a: &a {cpu: 1, memory: 1Gi}\n  b: &b {cpu: 2, replicas: 2}\n  c: {<<: [*a, *b], memory: 2Gi}"
    group = read(text).servers["c"]
    assert (group.cpu, group.memory, group.replicas) == (1, 2 << 30, 2)


MISTAKES = [
    (LAB.replace("bandwidth: 10", "bandwith: 10"), "servers.cpu-node: unknown key 'bandwith'. Did you mean 'bandwidth"),
    (LAB.replace("workers:", "Worker:"), "Did you mean 'workers'?"),
    ("servers: {s: {memroy: ~}}", "Did you mean 'memory'?"),
    ("servers: {s: {cpu:4}}", "space after the colon"),
    ("servers: {s: {replicas: 2, cpu:4}}", "Put a space after the colon"),
    (LAB.replace("batch_size: 40", "env: { CUDA_VISIBLE_DEVICES: 0,1 }"), "line 7: '1' has no value"),
    (LAB.replace("cpu: 14", "cpu: 1,5"), "line 3: '5' has no value"),
    (f"```yaml\n{LAB}```\n", "line 1: found the fence of a Markdown code block"),
    (LAB.replace("32Gi", "512m"), "servers.cpu-node.memory: '512m' is ambiguous"),
    (LAB.replace("old:", "new:"), "line 7: duplicate 'new'"),
    (LAB.replace("old:", "cpu-node:"), "duplicate group 'cpu-node'"),
    (LAB.replace("replicas: 3", "replicas: 2.5"), "servers.beside-gpu.replicas: must be a valid integer"),
    (LAB.replace("batch_size: 40", "batch_size: 0"), "workers.old.batch_size: must be greater"),
    (LAB.replace("batch_size: 40", f"batch_size: {10**30}"), "workers.old.batch_size: must be less"),
    (LAB.replace("batch_size: 40", "speed: nan"), "workers.old.speed"),
    (LAB.replace("batch_size: 40", "batch_size: 40, speed: 2"), "Keep one"),
    (LAB.replace("batch_size: 40", "batch_size: 40, max_batch_size: 8"), "above max_batch_size"),
    (LAB.replace("cpu: 14", "share: 2"), "share is missing from 'cpu-node'"),
    (LAB.replace("cpu: 14", "gpu: 2"), "servers.beside-gpu.gpu: a server keeps its shards on one GPU, not 2"),
    (LAB.replace("cpu: 14", "beside: neww"), "beside: 'neww' is not a group with workers. Did you mean 'new'?"),
    (LAB.replace("cpu: 14", "beside: cpu-node"), "beside: 'cpu-node' is not a group with workers"),
    (LAB.replace("old:", "my old:"), "'my old' is not a name"),
    (LAB.replace("  old", "\told"), "line 7: found a tab"),
    (LAB.replace("name: ", "name:\N{NO-BREAK SPACE}"), "no-break spaces"),
    (f"{LAB}---\n{LAB}", "expected a single document"),
    (f"# Zoë\n{LAB}".encode("latin-1"), "Save it as UTF-8"),
    ("", "'servers' is missing"),
    ("servers:", "'servers' is missing"),
    ('servers: {s: {"a\\nb\\e[2J": 1}}', r"unknown key 'a\nb\x1b[2J'"),
    ("servers: {s: {replicas: 0}}", "from 1 to 10,000 servers"),
    ("servers: {s: {<<: 3}}", "'<<' needs a mapping"),
    ("servers: &s {s: *s}", "recursive"),
    (ALIAS_BOMB, "Use fewer aliases"),
    ("- " * 2000, "nested too deeply"),
    ("#" * 2**21, "too large"),
]


@pytest.mark.parametrize(("content", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_gets_one_line_that_names_it(read, content, words):
    with pytest.raises(HetepsError, match=rf"lab\.yaml.*{re.escape(words)}") as refusal:
        read(content)
    assert "\n" not in str(refusal.value)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(HetepsError, match=r"absent\.yaml: No such file"):
        load(tmp_path / "absent.yaml")
