"""The npm package, installed in both of the ways that the manual gives."""

import configparser
import json
import re
import subprocess
import tarfile
import textwrap
from pathlib import Path

import pytest
from programs import need

ROOT = Path(__file__).parents[2]

# What the manual's fragments leave to their reader.
CONTEXT = """
import * as simpleio from "simpleio-messaging";
declare global {
  const client: simpleio.Client, label: HTMLElement;
  function show(message: simpleio.TopicMessage): void;
  function refetch(): Promise<void>;
}
"""

WRONG_CALLS = [
    "new Client();",
    'new Client("/", { clientID: "a" });',
    'client.send(1, { ttl: "30" });',
    'client.send(1, "add");',
    'client.on("price", message => message.topic);',
    'client.subscribe("news");',
    'client.subscribe("news", show, { history: "all" });',
    'client.subscribe("news", message => message.key.length);',
    'client.subscribe("news", show).position = "a";',
    'client.addEventListener("error", event => event.reason);',
]


def npm(*arguments, cwd):
    command = [need("npm"), *map(str, arguments), "--no-audit", "--no-fund", "--prefer-offline"]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def documented_examples():
    for page in [ROOT / "README.rst", *ROOT.glob("docs/**/*.rst")]:
        text = re.sub(
            r"\.\. example: \S+\n\n\.\. code-block", "", page.read_text()
        )  # those run in their examples
        blocks = re.findall(r"code-block:: (?:java|type)script\n\n((?: +.*\n|\n)+)", text)
        for number, block in enumerate(blocks):
            code = re.sub(r'from "\S*\?simpleio\.js"', 'from "simpleio-messaging"', textwrap.dedent(block))
            yield f"{page.stem}-{number}.ts", code + "export {};"


@pytest.fixture(scope="module")
def tsc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typescript")
    npm("install", "--prefix", folder, "typescript@5", cwd=folder)
    return folder / "node_modules/.bin/tsc"


def test_the_version_is_the_python_packages():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert json.loads((ROOT / "package.json").read_text())["version"] == setup["metadata"]["version"]


@pytest.mark.slow
def test_the_tarball_has_only_the_client(tmp_path):
    with tarfile.open(tmp_path / npm("pack", "--silent", ROOT, cwd=tmp_path)) as tarball:
        names = {name.removeprefix("package/") for name in tarball.getnames()}
    scripts = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("simpleio/**/*.js")}
    assert names == {"package.json", "README.rst", "simpleio/simpleio.d.ts", *scripts}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["folder", "tarball"])
def test_it_installs_and_its_types_accept_the_manual_and_refuse_wrong_calls(tmp_path, tsc, running, way):
    (tmp_path / "package.json").write_text('{"type": "module"}')
    source = ROOT if way == "folder" else tmp_path / npm("pack", "--silent", ROOT, cwd=tmp_path)
    npm("install", "--ignore-scripts", source, cwd=tmp_path)

    running.server.on("add")(lambda message: sum(message.body))
    script = f"""import {{ Client }} from "simpleio-messaging";
        const client = new Client("{running.url}");
        console.log(await client.send([1, 2], {{ event: "add" }}));
        await client.close();"""
    node = [need("node"), "--input-type=module", "--eval", script]
    assert subprocess.check_output(node, cwd=tmp_path, text=True) == "3\n"

    files = dict(documented_examples())
    assert {"browser-0.ts", "topics-0.ts"} <= set(files)
    files["context.ts"] = CONTEXT
    files["wrong.ts"] = "\n".join([*WRONG_CALLS, 'import { Client } from "simpleio-messaging";'])
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    modules = {"folder": ["esnext", "--moduleResolution", "bundler"], "tarball": ["nodenext"]}[way]
    command = [tsc, "--strict", "--noEmit", "--skipDefaultLibCheck", "--target", "es2022", "--module"]
    report = subprocess.run([*command, *modules, *files], cwd=tmp_path, capture_output=True, text=True).stdout
    refused = set(re.findall(r"^(\S+)\((\d+),\d+\): error", report, re.MULTILINE))
    assert refused == {("wrong.ts", str(line + 1)) for line in range(len(WRONG_CALLS))}, report
