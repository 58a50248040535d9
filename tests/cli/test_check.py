import json
import os
import re
import subprocess

import pytest

from .running import COMMAND, assert_one_message, ddpfix_command, needs_simulator, write

MODELS = """
    import argparse
    import os

    import torch
    from torch import nn

    argparse.ArgumentParser().parse_args()
    print("imported")
    os.system("echo from a subprocess")


    class Probing(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)

        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))  # \x1b[2J


    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.used(x + torch.ones(4, device=x.device))


    class Pairwise(Probing):
        def forward(self, x):
            return super().forward(x) @ x.T


    pairwise = lambda: (Pairwise(), torch.randn(4, 4))
    model = nn.ModuleDict({"red\\x1b[31m": Probing()})
    healthy = lambda: (nn.Linear(4, 4), torch.ones(2, 4))
    on_gpu = lambda: (nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda())
    with_tensor = lambda: (Spare(), torch.ones(2, 4))
    with_keywords = lambda: (Spare(), {"x": torch.ones(2, 4)})
    with_function = lambda: (Spare(), lambda model: model(torch.ones(2, 4).cuda()).sum())
    misfit = lambda: (Spare(), torch.ones(2, 5))
    needs_config = lambda config: Spare()
    nothing = lambda: None


    def raises():
        return {}["hidden_size"]


    if __name__ == "__main__":
        raise SystemExit("the training began")
"""


@pytest.fixture(autouse=True)
def models(tmp_path):
    write(tmp_path / "train.py", MODELS)


@pytest.mark.parametrize("target", ["train.py:Probing", "train:Probing", "./train.py:model"])
def test_findings_name_the_line(command, target):
    status, out, _ = command("check", target)
    assert status == 1
    assert "dtype-probe" in out
    assert "train.py:17" in out
    assert "\x1b" not in out
    assert r"\x1b[2J" in out


@pytest.mark.parametrize("name", ["healthy", pytest.param("on_gpu", marks=needs_simulator)])
def test_healthy_model(command, name):
    status, out, _ = command("check", f"train.py:{name}")
    assert status == 0
    assert "no findings" in out


@needs_simulator
@pytest.mark.parametrize("name", ["with_tensor", "with_keywords", "with_function"])
def test_example_shows_what_only_a_run_can(command, name):
    status, out, _ = command("check", f"train.py:{name}", "--format", "json")
    report = json.loads(out)
    assert status == 1
    assert report["ddp_kwargs"]["find_unused_parameters"] is True
    assert [set(finding["parameters"]) for finding in report["findings"]] == [{"spare.weight", "spare.bias"}]


def test_json_is_alone_on_stdout_and_has_the_documented_shape(tmp_path, pytestconfig):
    done = ddpfix_command("check", "--format=json", "train.py:model", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert "imported" in done.stderr
    assert "from a subprocess" in done.stderr
    manual = (pytestconfig.rootpath / "docs/command.md").read_text()
    assert [key for key in [*report, *report["findings"][0]] if f"| `{key}` |" not in manual] == []


@pytest.mark.long
def test_several_targets_are_checked_apart(command, tmp_path):
    """Both scripts import a `net.py`, and only the second one's has a fault."""
    write(tmp_path / "a/net.py", "import torch; model = torch.nn.Linear(1, 1)")
    write(tmp_path / "b/net.py", MODELS)
    for folder in "ab":
        write(tmp_path / folder / "run.py", "from net import model; import atexit; atexit.register(print, 1)")
    status, out, err = command(
        "check", "a/run.py:model", "absent.py:model", "b/run.py:model", "--format=json"
    )
    reports = [json.loads(line) for line in out.splitlines()]
    assert {each["target"]: [finding["name"] for finding in each["findings"]] for each in reports} == {
        "a/run.py:model": [],
        "b/run.py:model": ["dtype-probe"],
    }
    assert status == 2
    assert "there is no file absent.py" in err
    assert "could not check 1 of 3: absent.py:model" in err


@pytest.mark.long
def test_several_targets_fail_if_any_does(command, tmp_path):
    status, out, _ = command("check", "train.py:Probing", "train.py:healthy")
    assert status == 1
    assert re.search(
        r"==> train.py:Probing\n.*train.py:17.*==> train.py:healthy\n.*no findings", out, re.DOTALL
    )
    write(tmp_path / "dies.py", "import os; os._exit(0)")
    status, _, err = command("check", "dies.py:model", "train.py:healthy")
    assert status == 2
    assert "checking dies.py:model ended with status 0" in err


@pytest.mark.parametrize(
    ("words", "expected", "names"),
    [
        ("Probing --fail-on warning", 0, ["dtype-probe"]),
        ("Probing --ignore dtype-probe", 0, []),
        ("Probing --ignore stray-tensor", 1, ["dtype-probe"]),
        ("pairwise --fail-on warning", 1, ["dtype-probe", "runs-whole"]),
        ("pairwise --fail-on warning --ignore runs-whole", 0, ["dtype-probe"]),
        ("pairwise --ignore runs-whole --ignore dtype-probe", 0, []),
    ],
)
def test_what_fails_the_check(command, words, expected, names):
    status, out, _ = command("check", "--format=json", *f"train.py:{words}".split())
    assert (status, [each["name"] for each in json.loads(out)["findings"]]) == (expected, names)


def test_ignoring_an_unknown_finding_is_an_error(command):
    assert_one_message(*command("check", "train.py:model", "--ignore", "dtype"), "Did you mean dtype-probe?")


def test_annotations(command, tmp_path):
    source = MODELS.replace("# \x1b[2J", "# 5%0A").replace('print("imported")', 'os.chdir("/")')
    script = write(tmp_path / "nets/a,b\n::error::.py", source)
    status, out, _ = command("check", f"{script}:pairwise", "--format=github", "--fail-on=warning")
    probe, whole = out.splitlines()
    assert status == 1
    assert probe.startswith("::warning file=nets/a%2Cb%0A%3A%3Aerror%3A%3A.py,line=17,title=dtype-probe in ")
    assert "# 5%250A%0A" in probe
    assert whole.startswith("::error file=nets/")
    assert command("check", "train.py:healthy", "--format=github")[:2] == (0, "")


def test_annotation_in_an_installed_package_has_its_place_in_the_message(command, tmp_path):
    write(tmp_path / "site-packages/nets.py", MODELS)
    out = command("check", "site-packages/nets.py:Probing", "--format=github")[1]
    assert out.startswith("::error title=dtype-probe")
    assert "nets.py:17" in out


@pytest.mark.parametrize("target", ["project.nets.small:Zoo.build", "project/nets/small.py:Zoo.build"])
def test_module_in_a_package(command, tmp_path, target):
    write(tmp_path / "project/__init__.py", "WIDTH = 3")
    write(tmp_path / "project/nets/__init__.py", "")
    source = """
        import torch
        from .. import WIDTH

        class Zoo:
            build = staticmethod(lambda: torch.nn.Linear(WIDTH, 1))
    """
    write(tmp_path / "project/nets/small.py", source)
    assert command("check", target)[0] == 0


@pytest.mark.parametrize("file", ["other dir/fine-tune.v2.py", "scripts/json.py"])
def test_script_with_an_awkward_name_imports_its_neighbour(command, tmp_path, file):
    script = write(tmp_path / file, "from neighbour import net")
    write(script.with_name("neighbour.py"), "import torch; net = torch.nn.Linear(1, 1)")
    assert command("check", f"{file}:net")[0] == 0


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent.py:model", "there is no file absent.py"),
        ("absent.module:model", "there is no module absent"),
        ("train.py", "train.py:build_model"),
        ("train.py:helthy", "Did you mean healthy?"),
        ("train.py:nothing", "returned a NoneType"),
        ("train.py:needs_config", "cannot be called without arguments"),
        ("train.py:raises", 'return {}["hidden_size"]'),
        ("train.py:misfit", "return self.used(x + torch.ones(4, device=x.device))"),
        ("syntax.py:model", "SyntaxError"),
        ("needy:model", "No module named 'absent_dependency'"),
        ("quits.py:model", "ended the program with status 0"),
    ],
)
def test_could_not_check(command, tmp_path, target, cause):
    write(tmp_path / "syntax.py", "def broken(:")
    write(tmp_path / "needy.py", "import absent_dependency")
    write(tmp_path / "quits.py", "raise SystemExit(0)")
    assert_one_message(*command("check", target), cause)


@pytest.mark.parametrize(
    "words", [[], ["train.py:model", "--hf", "name"], ["train.py:model", "--format=xml"]]
)
def test_wrong_usage(command, words):
    status, _, err = command("check", *words)
    assert status == 2
    assert "usage: ddpfix check" in err


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_terminal_gets_progress_and_colour(tmp_path, no_color, is_coloured):
    ours, theirs = pytest.importorskip("pty").openpty()
    environment = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    words = [*COMMAND, "check", "train.py:Probing"]
    subprocess.run(words, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "building train.py:Probing" in shown
    assert "dtype-probe" in shown
    assert ("\x1b[" in shown) == is_coloured
