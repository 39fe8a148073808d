"""A stand-in for the parts of `lerobot` that run a policy. The scripts in benchmarks/ check the real ones.

Its policy goes on from the state at the speed between its last two observations, plus one a step.
"""

import collections
import json
import sys
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch

CHUNK = 8
STATE, CAMERA = "observation.state", "observation.images.camera1"


class Desk(gymnasium.Env):
    """Two joints that reach their goals at once, and a camera. `sent` has each action."""

    step_limit = 12
    action_space = gymnasium.spaces.Box(-1000, 1000, (2,))

    def __init__(self, size=(12, 16)):
        frames = gymnasium.spaces.Box(0, 255, (*size, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Dict(agent_pos=self.action_space, front=frames)
        self.sent = []

    def reset(self, *, seed=None, options=None):
        self.joints, self.time = np.zeros(2, "f4"), 0
        return self.observe(), {}

    def step(self, action):
        self.sent.append(float(action[0]))
        self.joints, self.time = np.array(action, "f4"), self.time + 1
        return self.observe(), float(action[1] > 5), False, self.time == self.step_limit, {}

    def observe(self):
        return {"agent_pos": self.joints, "front": np.full(self.observation_space["front"].shape, self.time, "u1")}


class RealDesk(Desk):
    is_hardware = True
    step_limit = 10_000

    def holding_action(self):
        return self.joints


class Policy:
    def __init__(self, config, log):
        self.config, self.log = config, log
        self.reset()

    def eval(self):
        return self

    def reset(self):
        self.states, self.actions = collections.deque(maxlen=2), collections.deque()

    def select_action(self, batch):
        self.states.append(batch[STATE])
        if not self.actions:
            self.actions.extend(self.predict_action_chunk(batch).unbind(1))
        return self.actions.popleft()

    def predict_action_chunk(self, batch):
        self.log.append({"frames": batch[CAMERA].shape[-2:], "task": batch["task"]})
        speed = self.states[-1] - self.states[0] + 1
        return self.states[-1][:, None] + speed[:, None] * torch.arange(1, CHUNK + 1, device=speed.device)[:, None]

    def count_queued_actions(self):
        return len(self.actions)

    def drop_queued_actions(self):
        self.actions.clear()


class Pipeline:
    steps = ()

    def __init__(self, names):
        self.names = names

    def __call__(self, given):
        return {self.names.get(name, name): value for name, value in given.items()} if self.names else given

    def reset(self):
        pass


class Server:
    """One that admits one client, and counts up from the state. While `answers` is clear, its chunks are late."""

    def __init__(self):
        self.is_up, self.weights, self.owner, self.requests = True, "sha256:1", None, 0
        self.answers = threading.Event()
        self.answers.set()

    def connect(self, config):
        if not self.is_up:
            raise ConnectionError("nobody listens")
        return Client(self, config)


class Client:
    def __init__(self, server, config):
        self.server, self.config, self.generation = server, config, 0
        self.artifact_identity, self.descriptor = server.weights, {"semantics": "joints"}
        state = SimpleNamespace(name=STATE, shape=(2,), dtype="float32", kind="tensor", names=("a.pos", "b.pos"))
        camera = SimpleNamespace(name=CAMERA, shape=(12, 16, 3), dtype="uint8", kind="rgb", names=())
        action = SimpleNamespace(name="action", shape=(2,), names=state.names)
        self.capabilities = SimpleNamespace(features=(state, camera), action_feature=action, action_interval=1 / 30)

    @property
    def present(self):
        return self.server.is_up

    def admit(self, **contract):
        if self.server.owner:
            raise RuntimeError("another client owns the deployment")
        self.server.owner = self

    def control(self, operation, generation):
        self.generation = generation

    def infer(self, request, cancelled):
        features = request.observation.features
        assert features[CAMERA].shape == (12, 16, 3)
        if not self.server.answers.wait(self.config.action_timeout_s):
            raise TimeoutError("deadline exceeded")
        self.server.requests += 1
        return SimpleNamespace(canonical_actions=torch.tensor(features[STATE]) + torch.arange(1, CHUNK + 1)[:, None])

    def close(self):
        if self.server.owner is self:
            self.server.owner = None


def install(monkeypatch):
    """Returns its `server`, the `log` of its local policies' passes, and their number of `loads`."""
    fake = SimpleNamespace(server=Server(), log=[], loads=0)

    def load(folder, config, strict):
        fake.loads += 1
        return Policy(config, fake.log)

    def read(path):
        return json.loads(path.read_text())

    def processors(config, folder, preprocessor_overrides):
        return Pipeline(read(folder / "policy_preprocessor.json")["steps"][0]["config"]["rename_map"]), Pipeline({})

    modules = {
        "policies.factory": {
            "PreTrainedConfig": SimpleNamespace(from_pretrained=lambda at: SimpleNamespace(**read(at / "config.json"))),
            "get_policy_class": lambda kind: SimpleNamespace(from_pretrained=load),
            "make_pre_post_processors": processors,
        },
        "policies": {"QueueSnapshot": lambda *parts: None},
        "utils.import_utils": {"register_third_party_plugins": lambda: None},
        "processor": {"bind_relative_anchor": lambda policy, before: None},
        "inference": {
            "RemoteInferenceConfig": SimpleNamespace,
            "ChunkRequest": SimpleNamespace,
            "ObservationSnapshot": lambda features, *rest, **more: SimpleNamespace(features=features),
            "ExecutionMode": SimpleNamespace(CHUNK="chunk"),
        },
        "remote_inference": {"RemoteClient": fake.server},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, f"lerobot.{name}", SimpleNamespace(**contents))
    return fake


def save_policy(folder, *, rename_map=None, cameras=(CAMERA,), **settings):
    """As one that was fine-tuned on a dataset with the camera "front"."""
    inputs = {STATE: {"shape": [2]}} | {name: {"shape": [3, 256, 256]} for name in cameras}
    config = {"type": "fake", "n_obs_steps": 2, "input_features": inputs, "output_features": {"action": {"shape": [2]}}}
    names = {"observation.images.front": CAMERA} if rename_map is None else rename_map
    steps = {"steps": [{"registry_name": "rename_observations_processor", "config": {"rename_map": names}}]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "model.safetensors").write_text("weights")
    for name in ("policy_preprocessor.json", "policy_postprocessor.json"):
        (folder / name).write_text(json.dumps(steps))
    return folder
