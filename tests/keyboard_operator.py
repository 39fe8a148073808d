"""A scripted operator at the keyboard, who answers what the terminal asks and does nothing else."""

from lerobot_rl.envs.teleop.operator_ui import OperatorUI


class Answers:
    """Types the next of `keys` whenever a line contains `prompt`. `heard` has every line."""

    def __init__(self, monkeypatch, type_keys):
        self.heard, self._scripts, self._type = [], {}, type_keys
        monkeypatch.setattr(OperatorUI, "say", lambda ui, text: self._hear(text))

    def on(self, prompt, *keys):
        """Each of `keys` is text, or a function that is called instead."""
        self._scripts[prompt] = iter(keys)
        return self

    def count(self, words):
        return sum(words in line for line in self.heard)

    def _hear(self, text):
        self.heard.append(text)
        for prompt, script in self._scripts.items():
            if prompt in text:
                answer = next(script, "q")
                self._type(answer() or "" if callable(answer) else answer)
