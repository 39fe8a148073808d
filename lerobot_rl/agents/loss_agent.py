"""Any TorchRL loss as an agent."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from torchrl.objectives import DDPGLoss, DQNLoss

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.loss_inputs import AdaptedPolicy, EncodingPolicy, FlatPolicy, ObservationEncoder
from lerobot_rl.agents.make import adopt
from lerobot_rl.agents.n_step import discounting_by_steps, one_discount
from lerobot_rl.agents.network_agent import encoder_view
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.options import SampleOptions, check_options
from lerobot_rl.spec.episode import as_key

_ANNEALED = AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule


class LossAgent(Agent):
    """An agent that minimises the sum of a TorchRL loss's `loss*` outputs.

    With `n_step`, the loss's estimator, which must be TD(0), is told how many steps the rewards covered. A loss of your
    own must read the batch's `steps_to_next_obs`.

    Args:
        policy: What acts, with any exploration module. That is annealed by one step for each update.
        loss: A `LossModule`, or any module from a batch to a TensorDict of losses.
        optimiser: One, or several that share the loss's parameters between them.
        updater: What moves the target networks after each update, such as `SoftUpdate`.
        max_grad_norm: Clip the gradients to this norm.
        encoder: From `make_encoder`. The policy and the loss are given its output as their "observation". A loss with
            "actor" in its name does not train it, unless there is no other.
        **sampling: Options of `ExperienceReplay.view`, such as `n_step` or `sampler`. Their `gamma` is the loss's.
            With `flat`, the policy too is given flat observations.

    Example:
        ```python
        import torch
        from torchrl.modules import MLP, QValueActor
        from torchrl.objectives import DQNLoss, SoftUpdate

        env = lr.make_env("CartPole-v1")
        actor = QValueActor(MLP(4, 2, num_cells=[32]), spec=env.action_spec, action_space="categorical")
        loss = DQNLoss(actor, action_space="categorical")
        agent = lr.LossAgent(actor, loss, torch.optim.Adam(loss.parameters()), SoftUpdate(loss, tau=0.02), flat=True)
        run = lr.train(agent, env, online_steps=40, warmup_steps=30, eval={"episodes": 1, "videos": 0})
        ```
    """

    def __init__(
        self,
        policy: nn.Module,
        loss: nn.Module,
        optimiser: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        updater: Any = None,
        *,
        max_grad_norm: float | None = None,
        encoder: ObservationEncoder | None = None,
        **sampling: Unpack[SampleOptions],
    ) -> None:
        self.optimisers = list(optimiser) if isinstance(optimiser, Sequence) else [optimiser]
        modules = isinstance(policy, nn.Module) and isinstance(loss, nn.Module)
        if not (modules and all(isinstance(each, torch.optim.Optimizer) for each in self.optimisers)):
            raise ConfigError("LossAgent takes a policy module, a loss module and an optimiser, in that order.")
        check_options(sampling)
        super().__init__(Spaces({}), next(loss.parameters()).device)  # `train` fills in the spaces
        self.policy, self.loss, self.updater, self.sampling = policy, loss, updater, sampling
        self.max_grad_norm = max_grad_norm and check_number("max_grad_norm", max_grad_norm, above=0)
        self.updates = 0
        inputs = [as_key(key)[-1] for key in getattr(loss, "in_keys", ())]
        self.needs_rewards = not inputs or "reward" in inputs
        if sampling.get("n_step", 1) > 1:
            self.sampling |= one_discount(loss, sampling)
        if encoder is not None:
            _check_encoder(encoder, self.optimisers, sampling)
            self.policy = EncodingPolicy(policy, encoder)
            self.sampling = encoder.sampling | self.sampling
            adopt(self, encoder.spaces)
        elif sampling.get("flat"):
            self.policy = FlatPolicy(policy, sampling.get("exclude") or ())

    @property
    def _encoder(self) -> ObservationEncoder | None:
        return self.policy.encoder if isinstance(self.policy, EncodingPolicy) else None

    def normalise_by(self, dataset: Dataset) -> None:
        if self._encoder is not None:
            self._encoder.perception.fit(dataset)

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        asked = replay.sampling | self.sampling | options
        if asked.get("n_step", 1) > 1:
            options |= one_discount(self.loss, asked)
        if self._encoder is None:
            return super().view(replay, **options)
        return encoder_view(self, self._encoder.perception, replay, options)

    def update(self, batch: TensorDictBase) -> Metrics:
        inputs = batch if self._encoder is None else self._encoder.transitions(batch)
        with discounting_by_steps(self.loss, inputs):
            outputs = self.loss(inputs)
        if inputs is not batch:
            batch.update(inputs.select("td_error", strict=False))
        losses = {name: value.mean() for name, value in outputs.items() if name.startswith("loss")}
        if not losses:
            raise ConfigError(
                f"None of the loss's outputs, {list(outputs.keys())}, has a name that starts with 'loss'."
            )
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        if self._encoder is None:
            torch.stack(list(losses.values())).sum().backward()
        else:
            self._backward_sparing_encoder(losses, list(self._encoder.parameters()))
        if self.max_grad_norm:
            encoder_weights = () if self._encoder is None else self._encoder.parameters()
            nn.utils.clip_grad_norm_([*self.loss.parameters(), *encoder_weights], self.max_grad_norm)
        for optimiser in self.optimisers:
            optimiser.step()
        if self.updater is not None:
            self.updater.step()
        for module in self.policy.modules():
            if isinstance(module, _ANNEALED):
                module.step()
        self.updates += 1
        scalars = {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.numel() == 1}
        return {name: value.detach() for name, value in (scalars | losses).items()}

    def compile(self) -> None:
        self.loss.compile()

    @torch.no_grad()
    def q(self, batch: TensorDictBase) -> torch.Tensor:
        critic, members = self._critics()
        steps = batch.to(self.device)
        if isinstance(self.policy, AdaptedPolicy):
            steps = self.policy.inputs(steps)
        estimates = []
        for weights in members:
            with weights.to_module(critic):
                outputs = critic(steps.copy())
            if "action_value" in critic.out_keys:  # one for each choice
                estimates.append(outputs["action_value"].gather(-1, steps["action"].reshape(*steps.shape, 1)))
            else:
                estimates.append(outputs[critic.out_keys[-1]].reshape(*steps.shape, 1))
        return torch.stack(estimates).mean(0)

    @torch.no_grad()
    def value(self, batch: TensorDictBase) -> torch.Tensor:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return self.q(self.policy(batch.to(self.device).copy()))

    def _backward_sparing_encoder(self, losses: Metrics, encoder_weights: list[nn.Parameter]) -> None:
        """An actor's loss would teach the encoder to show the critics whatever they value most, so only others do."""
        of_actor = [loss for name, loss in losses.items() if "actor" in name]
        others = [loss for name, loss in losses.items() if "actor" not in name]
        if of_actor and others:
            spared = set(encoder_weights)
            groups = [group["params"] for optimiser in self.optimisers for group in optimiser.param_groups]
            weights = [weight for group in groups for weight in group if weight.requires_grad and weight not in spared]
            torch.stack(of_actor).sum().backward(inputs=weights, retain_graph=True)
        torch.stack(others or of_actor).sum().backward()

    def _critics(self) -> tuple[Any, Sequence[TensorDictBase]]:
        """The loss's network of action values, and the weights of each member of its ensemble."""
        name = "value_network" if isinstance(self.loss, DDPGLoss | DQNLoss) else "qvalue_network"
        weights = getattr(self.loss, f"{name}_params", None)
        if weights is None:
            raise ConfigError(f"{type(self.loss).__name__} has no critics of actions that LossAgent can read.")
        return getattr(self.loss, name), weights.data.unbind(0) if weights.ndim else [weights.data]


def _check_encoder(encoder: object, optimisers: Sequence[torch.optim.Optimizer], sampling: SampleOptions) -> None:
    if not isinstance(encoder, ObservationEncoder):
        raise ConfigError(f"encoder must come from lerobot_rl.make_encoder, unlike {type(encoder).__name__}.")
    if sampling.get("flat"):
        raise ConfigError("An encoder already gives the loss a bare 'observation', so leave out flat=True.")
    optimised = {weight for each in optimisers for group in each.param_groups for weight in group["params"]}
    if any(weight.requires_grad and weight not in optimised for weight in encoder.parameters()):
        raise ConfigError("The encoder would never learn. Give the optimiser encoder.parameters() too.")
