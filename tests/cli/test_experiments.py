"""A user's own experiment files."""

from pathlib import Path

import pytest
import yaml

from lerobot_rl.data.locate import BUNDLED
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.runs.folder import read_options
from tests.commands import compose

MINE = """\
# Café runs
defaults:
  - so101_rlpd
  - override /teleop: scripted
  - _self_
agent:
  lr: 1e-3
  hidden: [64, 64]
batch_size: 128
output_dir: runs/${agent.name} 007
"""
SAME = "experiment=so101_rlpd", "teleop=scripted", "agent.lr=0.001", "agent.hidden=[64,64]", "batch_size=128"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options_of(content, *arguments):
    Path("mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return compose("train", ["experiment=mine.yaml", *arguments])


@pytest.mark.parametrize(
    "content",
    [
        MINE,
        f"# @package _global_\n---\n{MINE}",
        MINE.replace("\n", "\r\n").encode("utf-8-sig"),
        MINE.encode("utf-16"),
        MINE.replace(": ", ":\xa0").replace("\n  ", "\n\xa0\xa0"),
        MINE.replace("batch_size: 128", 'Batch-Size: "128"').replace("agent:\n  lr", "Agent:\n  LR"),
        MINE.replace("batch_size: 128", "batchSize: 128.0").replace("scripted", "Scripted"),
        MINE.replace("hidden: [64, 64]", "hidden:\n    - 64  # first\n    - 64"),
        MINE.replace("hidden: [64, 64]", "hidden: [\n    64,\n    64,\n  ]"),
        MINE.replace("agent:\n  lr: 1e-3\n  hidden", "agent.lr: 0.001\nagent.hidden"),
        "experiment: so101_rlpd\nteleop: scripted\n" + MINE.partition("_self_\n")[2],
        MINE + "eval:\n  # every: 10\ndataset:\n",
        MINE + "log_every: 0250\n",
    ],
)
def test_a_file_means_what_the_same_arguments_do_however_it_is_saved(content):
    assert options_of(content) == compose("train", [*SAME, "output_dir=runs/sac 007"])


def test_arguments_override_the_file_which_overrides_what_it_builds_on():
    Path("base.yml").write_text("seed: 5\nlog_every: 7\nagent: iql\n")
    config = options_of("defaults: [base]\nseed: 6\nbatch_size: 8\n", "batch_size=9")
    assert (config["log_every"], config["seed"], config["batch_size"], config["agent"]["beta"]) == (7, 6, 9, 3.0)


@pytest.mark.parametrize("place", ["mes réglages", "mes réglages/experiment"])
def test_a_config_folder_is_searched_first_and_may_build_on_a_name_that_it_hides(place):
    Path(place).mkdir(parents=True)
    Path(place, "so101_rlpd.yaml").write_text("defaults: [so101_rlpd]\nseed: 3\n")
    config = compose("train", ["experiment=so101_rlpd", "config_dir=mes réglages"])
    assert (config["seed"], config["online_steps"]) == (3, 8000)


@pytest.mark.parametrize(
    "arguments",
    [
        ["experiment=so101_hil", "dataset.keys={a.b: action, c: null}", "dataset.crop.front=[0,0,8,8]"],
        ["env=gym", "env.id=Pendulum-v1", "+env.g=9.0", "agent=tdmpc2", "dataset=none", "source=ray"],
        ["env=none", "output_dir=1e3"],
        ["experiment=robot_hil", "+env.cameras.side=/dev/video4", "env.calibration=007"],
    ],
)
def test_a_runs_saved_options_are_an_experiment(arguments):
    config = compose("train", arguments)
    assert options_of(yaml.safe_dump(config)) == config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nbatch_sise: 8\n", "mine.yaml, line 2: There is no option 'batch_sise'. Did you mean 'batch_size'"),
        ("agent:\nlr: 0.1\n", "line 2: There is no option 'lr'. Did you mean 'agent.lr'"),
        ("agent:\n  n_step: 3\n", "line 2: There is no option 'agent.n_step'"),
        ("agent: sacc\n", "line 1: There is no agent 'sacc'. Did you mean 'sac'"),
        ("seed: 1\nSeed: 2\n", "line 2: seed was already set in line 1"),
        ("online_steps: 8,000\n", "line 1: online_steps must be a whole number, not '8,000'"),
        ("agent:\n  lr: 0,001\n", "line 2: agent.lr must be a number"),
        ("seed:\n", "line 1: seed must be a whole number"),
        ("online_steps: 1:30\n", "line 1: online_steps must be a whole number"),
        ("online_steps: 8.000\n", "line 1: .*8000"),
        ("output_dir: [a, b]\n", "line 1: output_dir must be text"),
        ("seed: ${sed}\n", "line 1: .*'sed' not found"),
        ("agent:\n\tlr: 1\n", "line 2: This is not YAML.*not tabs"),
        ("seed: 1\n---\nseed: 2\n", "line 2: This is not YAML"),
        ("seed=1\n", "such as 'batch_size: 128'"),
        ("", "such as 'batch_size: 128'"),
        (MINE.encode("cp1252"), "not UTF-8"),
        ("eval: {every: 5.000}\n", "could mean 5 or 5000"),
        ("output_dir: None\n", "write output_dir=null"),
        ("output_dir: ~runs/a\n", "Write ~/runs/a"),
        ("agent: {hidden: [!!bool x]}\n", "Cannot read the value"),
        ("agent: {learning_rate: 1}\n", "Did you mean 'agent.lr'"),
        ("hydra: {run: {dir: x}}\n", "Did you mean 'output_dir'"),
        ("resume: true\n", "belongs on the command line"),
        ("defaults: [so101_rlp]\n", "line 1: There is no experiment 'so101_rlp'. Did you mean 'so101_rlpd'"),
        ("version: 3\n", "format version 3.*Upgrade"),
        ("defaults: [mine]\n", "included already"),
        ("dataset:\n  episodes: &a [*a]\n", "line 2: Cannot read the value"),
        ("a: &a {b: *a}\n", "contains itself"),
        ("a: &a [0]\nb: [" + "*a, " * 20 + "]\n", "over the limit"),
        ("a: " + "[" * 5000, "over the limit"),
        ("#" * 200_000, "over the limit"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1: Cannot read the value of seed"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_wrong_with_a_file_is_named(content, message):
    with pytest.raises(LeRobotRLError, match=message):
        options_of(content)


def test_a_run_resumes_with_its_edited_file_unless_that_contradicts_it(cli):
    settings = "env: none\noutput_dir: run\nbatch_size: 8\nagent: {hidden: [8]}\n"
    Path("mine.yaml").write_text(f"{settings}offline_steps: 2\n")
    cli("train", "experiment=mine.yaml")
    Path("mine.yaml").write_text(f"{settings}offline_steps: 4\n")
    assert "step_00000004" in cli("train", "experiment=mine.yaml", "resume=true")
    Path("mine.yaml").write_text(f"{settings}seed: 1\n")
    assert "cannot resume with seed=1" in cli("train", "experiment=mine.yaml", "resume=true", status=1)


def test_a_file_alone_never_drives_an_arm(cli):
    Path("mine.yaml").write_text("agent: sac\nonline_steps: 5\nenv: {id: robot, port: not-a-port}\n")
    assert "name its port yourself: env.port=not-a-port" in cli("train", "experiment=mine.yaml", status=1)


def test_an_argument_may_be_longer_than_a_files_name():
    assert compose("inspect", [f"episodes={list(range(200))}"])["episodes"] == list(range(200))


def test_what_an_experiment_fills_in_keeps_its_own_type():
    config = compose("train", ["experiment=so101_hil", "eval.every=null", "fps=12.5", "dataset.episodes=null"])
    assert (config["eval"]["every"], config["fps"], config["dataset"]["episodes"]) == (None, 12.5, None)


def test_a_later_choice_overrules_a_files_name_or_id():
    saved = yaml.safe_dump(compose("train", ["env=gym", "env.id=Hopper-v4", "teleop=keyboard", "source=ray"]))
    assert options_of(saved, "env=gym")["env"]["id"] == "Hopper-v4"
    config = options_of(saved, "env=xarm_push", "dataset=scripted")
    assert (config["env"]["id"], config["dataset"]["name"]) == ("xarm_push", "scripted")
    Path("base.yaml").write_text("agent: {name: sac}\n")
    assert options_of("agent: {lr: 0.1}\ndefaults: [base, override /agent: iql]\n")["agent"]["name"] == "iql"


@pytest.mark.parametrize(("given", "decay_steps"), [([], 6), (["agent.decay_steps=3"], 3)])
def test_a_saved_run_with_more_steps_does_not_spend_them_at_a_rate_of_zero(cli, given, decay_steps):
    cli("train", "env=none", "dataset.count=1", "offline_steps=3", "agent.hidden=[8]", *given, "output_dir=short")
    cli("train", "experiment=short/config.yaml", "offline_steps=6", "output_dir=long")
    assert read_options(Path("long"))["agent"]["decay_steps"] == decay_steps


def test_the_defaults_list_is_hydras():
    assert options_of("defaults: [_self_, so101_rlpd]\nonline_steps: 5\n")["online_steps"] == 8000
    both = options_of("defaults: [so101_cameras, so101_hil]\n")
    assert (both["env"]["cameras"], both["teleop"]["name"]) == (True, "scripted")


def test_a_reference_sees_defaults_other_references_and_the_arguments():
    config = options_of("log_every: ${eval.episodes}\noutput_dir: ${agent.name}_${log_every}_${seed}\n", "seed=4")
    assert (config["log_every"], config["output_dir"]) == (50, "bc_50_4")
    assert compose("train", ["output_dir=${seed}"])["output_dir"] == "${seed}"


def test_an_envs_own_options_arrive_as_they_were_written():
    own = {"id": "Mine-v0", "Mode": "off", "code": "007", "tint": "red #1", "note": "", "extras": {}, "g": 9.8}
    assert options_of(yaml.safe_dump({"env": own}))["env"] == own
    assert options_of("dataset:\n  keys: {a: 'x:y'}\nenv: {image_size: '32'}\n")["dataset"]["keys"] == {"a": "x:y"}


def test_an_experiments_count_of_demonstrations_never_cuts_the_users_own(cli):
    short = "experiment=so101_rlpd", "offline_steps=1", "online_steps=0", "env=none"
    assert "in 20 episodes" in cli("train", *short)
    assert "in 100 episodes" in cli("train", *short, f"dataset.path={BUNDLED['so101_lift']}")
