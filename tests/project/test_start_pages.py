"""The tutorial prints what it shows, and troubleshooting quotes messages that exist."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
SESSIONS = re.findall(r"```console\n(.*?)```", TUTORIAL, re.S)
PROMPT = re.compile(r"^\w*\$ (.*)\n", re.M)
PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", TUTORIAL, re.S):
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)


def typed(session):
    return ["sh", "-ec", "\n".join(PROMPT.findall(session))]


def lines_of(output):
    return sorted(re.sub(r"\(pid \d+ on .*?\)", "", output).splitlines())


def check(session, done):
    assert done.returncode == 0, done.stdout
    assert lines_of(done.stdout) == lines_of(PROMPT.sub("", session))


@pytest.mark.parametrize(
    "session", [s for s in SESSIONS if s.startswith("$")], ids=lambda s: PROMPT.match(s)[1]
)
def test_the_tutorial_on_one_host(folder, session):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(typed(session), env=os.environ | PATH, timeout=PATIENCE_S, **options)
    check(session, done)


def test_the_tutorial_on_two_hosts(folder, network):
    sessions = [session for session in SESSIONS if session.startswith("n0")]
    runs = network.run_commands(list(map(typed, sessions)), [0, 1], PATH)
    for session, done in zip(sessions, runs, strict=True):
        check(session, done)


def test_troubleshooting_quotes_real_messages():
    texts = [re.sub(r'"\s+"', "", path.read_text()) for path in ROOT.glob("csrc/**/*.c")]
    for path in ROOT.glob("pyc10d/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    source = "\n".join(texts)
    quotes = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quotes and not [quote for quote in quotes if quote not in source]


def test_the_kubernetes_recipe(folder, network):
    manifest = (ROOT / "docs/clusters.md").read_text()
    command = ast.literal_eval(re.search(r"command: (.*)", manifest)[1])
    env = dict(re.findall(r'\{name: (\w+), value: "(.*)"\}', manifest))
    env[re.search(r"name: (\w+)\s+valueFrom", manifest)[1]] = "secret"
    for host in network.hosts:
        with network.names_file(host).open("a") as names:
            print(network[0].ipv4, "train-0.train", file=names)
    pods = [["env", f"JOB_COMPLETION_INDEX={index}", *command] for index in range(2)]
    sessions = [session for session in SESSIONS if session.startswith("n0")]
    for session, done in zip(sessions, network.run_commands(pods, [0, 1], env | PATH), strict=True):
        check(session, done)


def test_one_table_has_every_variable():
    paths = [*ROOT.glob("pyc10d/**/*.py"), *ROOT.glob("csrc/**/*.c"), *ROOT.glob("pyc10d_*.py")]
    read = {name for path in paths for name in re.findall(r"PYC10D_[A-Z_]+", path.read_text())}
    table = (ROOT / "docs/variables.md").read_text()
    assert set(re.findall(r"^\| `(PYC10D_\w+)` \|", table, re.M)) == read
