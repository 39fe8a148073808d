"""Small ACT and diffusion checkpoints, made by the real LeRobot, give the same actions through us as through it.

    python benchmarks/lerobot_policy.py

Run it where both `lerobot[diffusion]` and this package are installed. The weights are random, and the normalisation is
far from the identity. It also goes through `eval` and `record`, and trains a residual on each.
The exit status is 1 if a check fails.
"""

import copy
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep, bind_relative_anchor

import lerobot_rl as lr
from lerobot_rl.agents.lerobot.local import LocalModel
from lerobot_rl.agents.lerobot.source import source_at
from lerobot_rl.agents.settings import LeRobotSettings
from lerobot_rl.cli.main import main as command

CAMERA, SIDE, STEPS, PLAYED = "observation.images.wrist", 64, 7, 3
ENV = ["env=gym", "env.id=Joints-v0"]
SCORING = ["eval.episodes=2", "eval.videos=0"]
TOLERANCE = 1e-3  # degrees


class Joints(gymnasium.Env):
    """Two joints in degrees that go half-way to their targets, and a camera that sees noise."""

    action_space = gymnasium.spaces.Box(-180, 180, (2,))
    observation_space = gymnasium.spaces.Dict(
        agent_pos=action_space,
        pixels=gymnasium.spaces.Dict(wrist=gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints = self.np_random.uniform(-90, 90, 2).astype("f4")
        return self.observe(), {}

    def step(self, action):
        self.joints = (self.joints + action) / 2
        return self.observe(), float(self.joints[0] > 0), False, False, {}

    def observe(self):
        frame = self.np_random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        return {"agent_pos": self.joints, "pixels": {"wrist": frame}}


def save_act(folder, relative=False, **settings):
    """Returns the policy and its processors, as they are in memory."""
    config = ACTConfig(
        input_features={
            "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
            CAMERA: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=5,
        dim_model=32,
        dim_feedforward=64,
        n_heads=2,
        n_encoder_layers=1,
        n_vae_encoder_layers=1,
        pretrained_backbone_weights=None,
        device="cpu",
        **settings,
    )
    joints = {"mean": torch.tensor([20.0, -35.0]), "std": torch.tensor([30.0, 12.0])}
    colours = {"mean": torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), "std": torch.full((3, 1, 1), 0.2)}
    statistics = {"observation.state": joints, "action": joints, CAMERA: colours}
    parts = ACTPolicy(config), *make_pre_post_processors(config, dataset_stats=statistics)
    if relative:  # with the two steps that pi0 saves for use_relative_actions
        _, before, after = parts
        anchor = RelativeActionsProcessorStep(enabled=True)
        before.steps = [anchor, *before.steps]
        after.steps = [*after.steps, AbsoluteActionsProcessorStep(enabled=True, relative_step=anchor)]
    config.pretrained_backbone_weights = ACTConfig.pretrained_backbone_weights  # as most have it: a pickle to download
    for part in parts:
        part.save_pretrained(folder)
    return parts


def save_diffusion(folder, features=None, **settings):
    """Of two joints and one camera, unless `features` has other shapes."""
    shapes = features or {"observation.state": (2,), CAMERA: (3, SIDE, SIDE)}
    kinds = {1: FeatureType.STATE, 3: FeatureType.VISUAL}
    joints = shapes["observation.state"]
    config = DiffusionConfig(
        input_features={name: PolicyFeature(kinds[len(shape)], shape) for name, shape in shapes.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, joints)},
        down_dims=(16, 32),
        diffusion_step_embed_dim=16,
        spatial_softmax_num_keypoints=4,
        num_inference_steps=3,
        pretrained_backbone_weights=None,
        device="cpu",
        **settings,
    )
    span = {"min": torch.full(joints, -20.0), "max": torch.full(joints, 40.0)}
    colours = {"mean": torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), "std": torch.full((3, 1, 1), 0.2)}
    statistics = {name: span if len(shape) == 1 else colours for name, shape in shapes.items()} | {"action": span}
    parts = DiffusionPolicy(config).eval(), *make_pre_post_processors(config, dataset_stats=statistics)
    for part in parts:
        part.save_pretrained(folder)
    return parts


def in_lerobot(parts, episode):
    """Its actions for an episode's observations, by the calls of its own control loop."""
    policy, before, after = parts
    policy.reset()
    actions = []
    for step in episode["observation"]:
        observation = {"observation.state": step["state"].numpy(), CAMERA: step["wrist"].permute(1, 2, 0).numpy()}
        batch = prepare_observation_for_inference(copy.deepcopy(observation), torch.device("cpu"))
        actions.append(after(policy.select_action(before(batch)))[0])
    return torch.stack(actions)


def agree(what, ours, theirs):
    gap, spread = (ours - theirs).abs().max().item(), theirs.std(0).min().item()
    print(f"{what}: {len(ours)} actions within {gap:.1e} degrees of LeRobot's, which vary by {spread:.2g}")
    return gap < TOLERANCE < spread


def run(*arguments):
    status = command(list(arguments))
    print(f"{arguments[0]}: exit status {status}")
    return not status


def check_recording(what, folder, parts):
    recorded = run("record", f"checkpoint={folder}", *ENV, "episodes=2", f"output_dir={folder}_episodes")
    episodes = list(lr.load_dataset(f"{folder}_episodes").episodes())
    ours = torch.cat([episode["action"] for episode in episodes])
    return agree(what, ours, torch.cat([in_lerobot(parts, episode) for episode in episodes])) and recorded


def check_relative(folder):
    """Whether each chunk is added to the state at which it was planned, and not to the latest."""
    policy, before, after = save_act(folder, relative=True, n_action_steps=PLAYED)
    bind_relative_anchor(policy, before)
    planned_ahead = check_chunks("relative chunks, planned ahead", folder, (policy, before, after))
    after.steps = after.steps[:-1]  # which leaves the offsets
    episode = next(lr.rollout(lr.make_env("Joints-v0"), lr.load_agent(folder, device="cpu").policy, seed=0))
    origins = episode["observation", "state"][::PLAYED].repeat_interleave(PLAYED, 0)[:STEPS]
    expected = origins + in_lerobot((policy, before, after), episode)
    return agree("with relative actions", episode["action"], expected) and planned_ahead


def check_same_noise(what, folder, parts):
    """For a policy that draws noise: both sides start from one random state."""
    env, policy = lr.make_env("Joints-v0"), lr.load_agent(folder, device="cpu").policy
    torch.manual_seed(1)
    episode = next(lr.rollout(env, policy))
    torch.manual_seed(1)
    return agree(what, episode["action"], in_lerobot(parts, episode))


def check_chunks(what, folder, parts):
    """Whether the chunks that are planned ahead, each from the last few observations alone, are those of its loop."""
    model = LocalModel(source_at(folder), LeRobotSettings(path=str(folder), stores_proposals=True), torch.device("cpu"))
    episode = next(lr.rollout(lr.make_env("Joints-v0"), seed=0))
    steps = episode.split(1)
    torch.manual_seed(1)
    chunks = [model.chunk(steps[: time + 1][-model.history :], False)[0] for time in range(0, STEPS, PLAYED)]
    torch.manual_seed(1)
    return agree(what, torch.cat(chunks)[:STEPS], in_lerobot(parts, episode))


def check_residual(folder):
    """Whether a residual that is loaded again has learned a correction within its bound."""
    schedule = ["offline_steps=0", "online_steps=21", "batch_size=8", "agent.actor_after=2", f"output_dir={folder}_run"]
    data = [f"dataset.path={folder.with_name('queued_episodes')}", "agent.bound=5"]
    schedule.append("agent.trial_episodes=0")  # or so short a run would still play its base
    trained = run("train", "agent=residual", f"init_from={folder}", *ENV, *data, *schedule, *SCORING)
    env, policies = lr.make_env("Joints-v0"), (lr.load_agent(path).policy.eval() for path in (folder, f"{folder}_run"))
    clone, corrected = (next(lr.rollout(env, policy, seed=0, max_steps=PLAYED))["action"] for policy in policies)
    correction = (corrected - clone).abs().max().item()
    print(f"the residual corrects by up to {correction:.2g} degrees")
    return trained and TOLERANCE < correction <= 5


def refuse_to_unpickle(*arguments, **keywords):
    raise AssertionError("A pickle was about to be loaded.")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.load = torch.hub.download_url_to_file = refuse_to_unpickle
    gymnasium.register("Joints-v0", Joints, max_episode_steps=STEPS)
    with tempfile.TemporaryDirectory() as scratch:
        queued, ensembled = Path(scratch, "queued"), Path(scratch, "ensembled")
        act = save_act(queued, n_action_steps=PLAYED)
        noisy = Path(scratch, "diffusion")
        diffusion = save_diffusion(noisy, n_obs_steps=2, horizon=8, n_action_steps=PLAYED)
        passed = [
            check_recording("with a queue", queued, act),
            check_chunks("ACT's chunks, planned ahead", queued, act),
            check_same_noise("diffusion", noisy, diffusion),
            check_chunks("diffusion's chunks, planned ahead", noisy, diffusion),
            check_relative(Path(scratch, "relative")),
            check_residual(queued),
            check_residual(noisy),
            run("eval", f"checkpoint={queued}", *ENV, *SCORING, f"output_dir={scratch}/eval"),
            check_recording(
                "with an ensemble", ensembled, save_act(ensembled, n_action_steps=1, temporal_ensemble_coeff=0.01)
            ),
            check_residual(ensembled),
        ]
    sys.exit(not all(passed))
