"""`benchmarks.first_contact`, with stand-ins for the steps and workers that need a GPU."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, peers
from benchmarks.case import Case, same_output
from benchmarks.cases import CASES
from benchmarks.first_contact import __main__ as command
from benchmarks.first_contact import benchmark, report, worker
from benchmarks.first_contact.steps import DEADLINE, Step, python, run_all
from cute_attention._cli import worker as supervised
from cute_attention._cli.main import _parser
from support.fake_gpu import fake_gpu

STEP = """
import os, subprocess, sys, time
print("began", *sys.argv[1:])
def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    print("child", child.pid)
    time.sleep(60)
if sys.argv[1] == "hang":
    hang()
if sys.argv[1] == "crash":
    os.kill(os.getpid(), 9)
os.write(1, b"\\xff is no text\\n")
sys.exit(3 if sys.argv[1] == "fail" else 0)
"""


@pytest.fixture
def step(tmp_path, monkeypatch):
    (tmp_path / "a_step.py").write_text(STEP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return lambda name, *more, share=1: Step(name, python("a_step", name, *more), share)


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(text):
    """Whether the child that a hung step named in this text has."""
    try:
        return ") Z" in Path(f"/proc/{text.split('child ')[1].split()[0]}/stat").read_text()
    except OSError:
        return True


def test_every_step_runs_whatever_the_others_do(step, tmp_path):
    absent = Step("absent", [str(tmp_path / "no-such-program")], 1)
    steps = [step("hang"), step("crash"), step("fail"), absent, step("pass", DEADLINE, share=46)]
    start = time.monotonic()
    records = run_all(steps, 100, tmp_path / "report.md")
    assert [record.outcome for record in records] == [
        "stopped at its time limit",
        "crashed (Killed)",
        "failed (exit status 3)",
        "did not start (No such file or directory)",
        "ok",
    ]
    text = (tmp_path / "report.md").read_text()
    assert "| hang | stopped at its time limit | 2 |" in text and "- torch: 2." in text
    assert "began crash" in text and "is no text" in text and "line 7 in hang" in text
    deadline = float(text.split("began pass ")[1].split()[0])  # the last step has all that is left
    assert deadline - start == pytest.approx(100, abs=1)
    wait_until(partial(has_ended, text))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda x: x.name)
def test_the_report_outlives_the_command(step, tmp_path, number):
    steps, out = [step("pass"), step("hang"), step("later")], tmp_path / "new" / "report.md"
    script = (
        f"import sys; from {command.__name__} import *; import {command.__name__} as command; "
        f"command.steps = lambda full, jobs: {steps}; sys.exit(main() + ('torch' in sys.modules))"
    )
    process = subprocess.Popen([sys.executable, "-c", script, "--out", out], cwd=report.ROOT)
    wait_until(lambda: out.exists() and "child" in out.read_text())
    group = os.getpgid(int(out.read_text().split("child ")[1].split()[0]))
    process.send_signal(number)
    assert process.wait() == (1 if number == signal.SIGTERM else -number)
    text = out.read_text()
    assert all(x in text for x in ("| pass | ok |", "| hang | unfinished |", "| later | not run |"))
    if number == signal.SIGKILL:
        os.killpg(group, number)
    wait_until(partial(has_ended, text))


def test_a_flood_of_output_keeps_both_ends(tmp_path):
    record = report.Record("flood", lines=[f"line {i}." for i in range(10_000)])
    report.write(tmp_path / "report.md", {}, [record])
    text = (tmp_path / "report.md").read_text()
    assert "line 0." in text and "[6000 lines are left out]" in text and "line 9999." in text


@pytest.mark.parametrize(
    "arguments", [["--minutes", "0"], ["--minutes", "nan"], ["--jobs", "1"], ["--out", "."]]
)
def test_bad_options_are_refused_before_any_step(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("full", [False, True])
def test_the_steps_name_modules_and_options_that_exist(full):
    called = [step.command[len(python("")) - 1 :] for step in command.steps(full, 12)[1:]]
    assert all(find_spec(module) for module, *_ in called)
    assert _parser().parse_args(called[0][1:]).quick != full
    tuning = {f".{path.stem}" for path in report.ROOT.glob("packages/*/benchmarks/tune*.py")}
    assert {module[module.rindex(".") :] for module, *_ in called[2:]} == tuning


@pytest.mark.parametrize("blackwell", [False, True])
def test_the_cases_and_peers_exist(monkeypatch, blackwell):
    monkeypatch.setattr(gpu, "is_blackwell", lambda: blackwell)
    assert set(benchmark.CASES) <= CASES.keys()
    _, *others = (name for team in benchmark._teams(12) for name in team)
    assert set(others) <= set(filter(peers.runs_here, peers.NAMES))


WORKER = f"""
import os, runpy, time
def answer(request):
    case, (name,), with_ours = request["case"], request["peers"], request["with_ours"]
    if case == f"{{name}}/crash" or (case == f"{{name}}/crash-beside-us" and with_ours):
        os._exit(5)
    if case == f"{{name}}/hang":
        time.sleep(60)
    if case.startswith("alone/") and name != "ours":  # it raises if another peer is here
        os.mkdir(os.environ["BUSY"]), time.sleep(0.05), os.rmdir(os.environ["BUSY"])
    own, theirs = {{"ours": (9, None), "fast": (10, 20), "slow": (11, 50)}}[name]
    us = ({{"ours": own}} if with_ours else {{}}) | ({{name: theirs}} if theirs else {{}})
    return {{"case": case, "flops": 1, "bytes": 1, "us": us, "absent": {{}}}}
runpy.run_path({supervised.__file__!r})["serve"](answer)
"""
TEAMS = {("ours",): 2, ("slow",): 1, ("fast",): 2}


def run(teams, cases, seconds, jobs=12):
    command = [sys.executable, "-c", WORKER]
    results = benchmark.run(command, teams, cases, seconds=seconds, jobs=jobs)
    return {result.case: (result.us, result.absent) for result in results}


def test_a_crash_or_a_hang_costs_one_call_and_names_its_owner(monkeypatch):
    monkeypatch.setattr(benchmark, "_CALL_SECONDS", 2)
    cases = ["ours/crash", "ours/hang", "fast/crash", "slow/crash-beside-us", "all/well"]
    crash = "failed (CRASH: exit status 5)"
    assert run(TEAMS, cases, seconds=200) == {
        "ours/crash": ({}, {"ours": crash}),
        "ours/hang": ({}, {"ours": "failed (HANG: no answer in 2 s)"}),
        "fast/crash": ({"ours": 11, "slow": 50}, {"fast": crash}),
        "slow/crash-beside-us": ({"ours": 10, "fast": 20}, {"slow": crash}),
        "all/well": ({"ours": 10, "slow": 50, "fast": 20}, {}),
    }


def test_few_jobs_keep_every_peer_and_make_them_take_turns(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "is_blackwell", lambda: True)
    assert benchmark._teams(2) == dict.fromkeys(benchmark._teams(12), 1)
    monkeypatch.setenv("BUSY", str(tmp_path / "busy"))
    results = run(TEAMS, ["alone/a", "alone/b"], seconds=200, jobs=3)
    assert list(results.values()) == [({"ours": 10, "slow": 50, "fast": 20}, {})] * 2


def test_a_peer_that_never_answers_leaves_time_for_ours():
    results = run({("ours",): 1, ("slow",): 1}, ["slow/hang", "a/later"], seconds=5, jobs=2)
    assert [us for us, _ in results.values()] == [{"ours": 9}] * 2
    assert all(why["slow"].startswith("not reached in time") for _, why in results.values())


def test_a_worker_runs_only_what_it_is_asked_for(monkeypatch):
    def case(error=0):
        def call(name, us):
            return partial(fake.launch, name, us, torch.ones(4))

        makers = {name: partial(call, name, 30) for name in ("fa4", "fa4-dense", "cudnn")}
        return Case(1, 1, makers, call("ours", 10), lambda _: error, same_output(torch.bfloat16))

    def ask(name, peer, with_ours):
        return worker.answer({"case": name, "peers": [peer], "with_ours": with_ours})

    monkeypatch.setattr(worker, "CASES", {"right": case, "wrong": partial(case, error=2)})
    with fake_gpu(monkeypatch, worker) as fake:
        assert ask("right", "fa4", False)["us"].keys() == {"fa4", "fa4-dense"}
        assert "ours" not in fake.replayed
        assert ask("right", "cudnn", True)["us"] == pytest.approx({"ours": 10, "cudnn": 30})
        assert ask("right", "ours", True)["us"].keys() == {"ours"}
        assert ask("wrong", "ours", True)["absent"]["ours"].startswith("failed (WrongResultError")
