"""Options that make a run tiny, and what it leaves."""

from lerobot_rl.training.checkpoints import Checkpoint

SMALL = {"batch_size": 8, "log_every": 5, "eval": {"episodes": 2, "videos": 0, "max_steps": 3}}
TYPED = ("batch_size=8", "log_every=5", "eval.episodes=2", "eval.videos=0", "eval.max_steps=3", "agent.hidden=[8]")
SAC = {"name": "sac", "hidden": [8]}


def weights(run):
    return (Checkpoint.find(run).path / "policy.safetensors").read_bytes()
