"""What `heteps run --hosts` works out by itself: the hosts, the members on them, and what they are sent and need."""

import shlex
import subprocess
import sys

import pytest

from heteps.config import cluster, hosts
from heteps.config.cluster import Cluster
from heteps.config.program import Program
from heteps.errors import HetepsError
from heteps.launch.ssh import imports, problems
from heteps.launch.ssh.connection import Greeting, Unreachable, word
from heteps.launch.ssh.facts import Facts
from heteps.launch.ssh.layout import Layout, labels
from heteps.launch.ssh.project import Project
from heteps.launch.ssh.routes import Advertised
from tests.schedulers.rendering import ODD


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_hosts_as_people_write_them():
    written = "alpha, me@beta.lab.org,10.0.0.7 fd00::1,ssh://me@[fd00::2]:2222,beta,a-server,"
    found = hosts.parse(written)
    assert list(labels(found).values()) == ["alpha", "beta", "10-0-0-7", "fd00-1", "fd00-2", "beta_2", "a_server"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-oProxyCommand=id", "not a host"),
        ("a;id", "not a host"),
        ("$(id)", "not a host"),
        ("alpha:2", "write ssh://alpha:2"),
        ("a,b,a", "listed twice"),
    ],
)
def test_what_is_no_host_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        hosts.parse(text)


@pytest.mark.parametrize("path", [text for text in ODD if text])
def test_a_path_stays_text_in_the_remote_shell_and_in_a_command_to_paste(path):
    line = f"printf %s {word(path)}"
    assert subprocess.run(["sh", "-c", line], capture_output=True).stdout.decode() == path
    assert shlex.split(problems.on("alpha", line)) == ["ssh", "alpha", line]


def members(layout, gpus):
    found = layout.cluster(gpus)
    groups = found.server_members | found.worker_members
    return {name: (host, groups[name].gpu or groups[name].env or None) for name, host in layout.places(found).items()}


def test_a_host_gets_a_server_and_a_worker_for_each_gpu():
    assert members(Layout(["a", "me@b"]), {"a": ["0", "1"]}) == {
        "a-server-0": ("a", None),
        "b-server-0": ("me@b", None),
        "a-0": ("a", 1),
        "a-1": ("a", 1),
        "b-0": ("me@b", None),
    }


def test_more_workers_than_gpus_take_them_in_turn():
    found = members(Layout(["a"], workers=3), {"a": ["4", "5"]})
    assert [env["CUDA_VISIBLE_DEVICES"] for name, (_, env) in found.items() if "gpu" in name] == ["4", "4", "5"]


def test_the_groups_of_a_file_take_their_own_hosts_or_those_beside_them_or_all_in_turn():
    servers = {"near": {"beside": "new", "replicas": 2}, "any": {}}
    file = cluster.parse({"servers": servers, "workers": {"new": {"hosts": ["b", "c"]}, "old": {"replicas": 2}}}, "lab")
    assert Cluster.from_yaml(file.to_yaml()) == file
    places = Layout(["a", "b"], file).places(file)
    assert " ".join(f"{name}@{host}" for name, host in places.items()) == (
        "new-0@b new-1@c old-0@a old-1@b near-0@b near-1@c any-0@a"
    )


def test_a_host_that_would_be_idle_is_refused():
    with pytest.raises(HetepsError, match="No member is left for b"):
        members(Layout(["a", "b"], servers=1, workers=1), {})
    with pytest.raises(HetepsError, match="2 hosts are too many for 1 replica"):
        cluster.parse({"servers": {"s": {"hosts": ["a", "b"], "replicas": 1}}}, "lab")


def test_the_files_are_those_that_git_would_take(tmp_path, monkeypatch):
    names = ["train.py", "a.log", "keep.log", "data/x", "sub/data", "sub/b.tmp", "sub/c.log", "top", "sub/top", "é f"]
    write(tmp_path / "src", dict.fromkeys(names, "") | {"sub/.gitignore": "*.tmp\r\n!c.log\r\n"})
    write(tmp_path, {".gitignore": "\ufeff*.log\n!keep.log\n", "src/.gitignore": "data/\n/top\n", "other.py": ""})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-z", "--others", "--exclude-standard", "src"]
    taken = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    write(tmp_path / "src", {"env/pyvenv.cfg": "", "__pycache__/a.pyc": "", "saved/checkpoint": "", ".ssh/key": ""})
    (tmp_path / "src/sub/loop").symlink_to(tmp_path / "src")
    monkeypatch.chdir(tmp_path)
    project = Project(Program(str(tmp_path / "src/train.py")), 1000, [tmp_path / "src/saved"])
    assert sorted(project.files) == sorted(taken) and len(taken) == 8
    assert (project.working, project.program.target) == (".", "src/train.py")


@pytest.mark.parametrize(("start", "working", "script"), [("src/sub", "sub", "../train.py"), ("far", ".", "train.py")])
def test_the_working_directory_on_a_host(start, working, script, tmp_path, monkeypatch):
    write(tmp_path, {"src/train.py": "", "src/sub/a": "", "far/b": "", "src/.gitignore": "*.py"})
    monkeypatch.chdir(tmp_path / start)
    project = Project(Program(str(tmp_path / "src/train.py")), 1000, [])
    assert (project.working, project.program.target) == (working, script) and "train.py" in project.files


def test_a_folder_past_the_limit_is_refused_with_its_largest_part(tmp_path):
    write(tmp_path, {"a.py": "#", "data/1": "x" * 600, "data/2": "x" * 600})
    with pytest.raises(HetepsError, match=r"holds over 1000 B to send, much of it in data\..*--upload-limit"):
        Project(Program(str(tmp_path / "a.py")), 1000, [])


def test_what_a_script_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.delitem(sys.modules, "keras", raising=False)
    files = {
        "train.py": "import os, heteps, on_its_own_path\nfrom lib import model\ndef f():\n    import torch, yaml",
        "lib/__init__.py": "",
        "lib/model.py": "import keras\nfrom . import data",
        "lib/data.py": "from sklearn.datasets import load_digits",
        "unused.py": "import tensorflow",
    }
    write(tmp_path, files)
    found = imports.of(Project(Program(str(tmp_path / "train.py")), 1000, []))
    assert (sorted(found.needed), sorted(found.frameworks)) == (["jax", "keras", "sklearn"], ["jax", "keras", "torch"])


def test_a_host_is_told_the_version_that_most_have():
    def having(**modules):
        return Facts(1, 1, "/", 1, {}, [], modules)

    working = {
        "a": having(torch="2.9.1", sklearn=""),
        "b": having(torch="2.9.1"),
        "c": having(torch="2.10.0", sklearn=""),
    }
    assert dict(problems.of_packages("/p", imports.Imports(["torch", "sklearn"], ["torch"]), working)) == {
        "b": "lacks sklearn. Run: ssh b '/p -m pip install scikit-learn'",
        "c": "has torch 2.10.0, where the job needs torch==2.9.1. Run: ssh c '/p -m pip install torch==2.9.1'",
    }


@pytest.mark.parametrize(
    ("code", "said", "command"),
    [
        (255, "Host key verification failed.", "ssh a true"),
        (255, "ssh: Could not resolve hostname a: Name or service not known", "ssh -v a true"),
        (255, "ssh: connect to host a port 22: Connection refused", "sudo systemctl start ssh"),
        (127, "sh: 1: exec: /v/bin/python: not found", "ssh a 'python3 -m venv /v'"),
        (None, "", "ssh -v a true"),
    ],
)
def test_each_failure_of_ssh_ends_in_a_command(code, said, command):
    assert problems.of_ssh("a", "/v/bin/python", Unreachable(code, said)).endswith(command)


def test_an_old_python_and_a_missing_heteps_are_told_apart():
    assert "has Python 3.8.2" in problems.of_greeting("a", "/p", Greeting([3, 8, 2], None, "SyntaxError"), "d")
    missing = Greeting([3, 12, 3], None, "ModuleNotFoundError: No module named 'heteps'")
    assert problems.of_greeting("a", "/p", missing, "d").startswith("has no heteps")


def test_advertise_chooses_among_a_hosts_addresses():
    own, given = ["127.0.0.1", "10.1.0.7", "10.2.0.7"], Advertised.parse("10.2.0.0/16, b=fd00::1", ["a", "me@b"])
    assert Advertised().candidates("me@a", own) == [["127.0.0.1"], own[1:], ["a"]]
    assert (given.candidates("a", own), given.candidates("me@b", own)) == ([["10.2.0.7"]], [["fd00::1"]])
    with pytest.raises(HetepsError, match=r"has no address in 10\.2\.0\.0/16"):
        given.candidates("a", own[:2])
    for text, words in {"c=10.0.0.1": "none of the hosts", "10.0.0.1": "HOST=ADDRESS", "a=x:1": "HOST=ADDRESS"}.items():
        with pytest.raises(HetepsError, match=words):
            Advertised.parse(text, ["a"])
