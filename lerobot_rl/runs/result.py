"""What `train` returns."""

import dataclasses
from pathlib import Path

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import name_of
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.inspection import notebook
from lerobot_rl.inspection.summary import rounded


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished training run. Jupyter shows its curves, its scores and its videos.

    `train` makes it. It stands for its folder wherever a path is taken.

    Args:
        agent: As the last checkpoint has it.
        scores: What `eval_policy` gave for the last checkpoint. None if the run had no env.
        metrics: The rows of `metrics.csv`, each a dict of its `step` and what was measured there.
        folder: Where the options, checkpoints, metrics, videos and collected episodes are.
        plays: After fine-tuning, which of its policies `agent` has, and the evidence for that one.

    Example:
        ```python
        run = lr.train("bc", None, lr.load_dataset("so101_lift"), offline_steps=20)
        print(run.metrics[-1], run.folder)
        agent = lr.load_agent(run)
        ```
    """

    agent: Agent
    scores: Scores | None
    metrics: list[dict[str, float]]
    folder: Path
    plays: str | None = None

    def __fspath__(self) -> str:
        """So that a run stands for its folder in `load_agent` and `compare`."""
        return str(self.folder)

    def __repr__(self) -> str:
        facts = [name_of(self.agent).rpartition(":")[2], f"{self.metrics[-1]['step']:,} updates"]
        if self.scores and self.scores.has_success:
            facts.append(f"{self.scores['pc_success']:.0f}% success")
        if self.scores:
            facts.append(f"return {rounded(self.scores['avg_sum_reward'])}")
        if self.scores and "normalized_score" in self.scores:
            facts.append(f"score {self.scores['normalized_score']:.1f}")
        return f"Run({str(self.folder)!r}, {', '.join(facts)})"

    def _repr_html_(self) -> str:
        curves = notebook.figure_html(repr(self), self.folder / "curves.png")
        return curves + (self.scores._repr_html_() if self.scores else "")
