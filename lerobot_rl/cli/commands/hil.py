"""Run a learner and an actor on this machine, as two processes. It takes the options of `train`.

lerobot-rl hil experiment=so101_hil output_dir=DIR
lerobot-rl hil output_dir=DIR resume=true
"""

import multiprocessing
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from lerobot_rl.cli import runs
from lerobot_rl.cli.main import main
from lerobot_rl.errors import LinkError, import_extra
from lerobot_rl.signals import StopRequest


def run(arguments: Sequence[str]) -> None:
    """The actor is this process, because the operator's keys come from its terminal."""
    config = runs.compose_resumable("hil", arguments)
    import_extra("grpc", "grpc")
    config["output_dir"] = str(runs.new_folder(config, "hil"))
    # So that, should the port be another run's, this actor sends it nothing.
    os.environ.setdefault("LEROBOT_RL_TOKEN", secrets.token_hex())
    arguments = ["learner", *arguments, f"output_dir={config['output_dir']}"]
    learner, stop = multiprocessing.get_context("spawn").Process(target=_learn, args=[arguments]), StopRequest()
    learner.start()
    try:
        from lerobot_rl.cli.linking import act

        _once_ended(learner, stop.set)
        act(config, stop, learner_is_starting=True)
        with stop:
            while not stop:
                learner.join(0.1)
    finally:
        interrupted = learner.is_alive() and not wait([learner.sentinel], 0.2)
        if interrupted:
            learner.terminate()
        learner.join()
    if interrupted:
        raise KeyboardInterrupt
    if learner.exitcode:
        raise LinkError("The learner has failed, so the actor has stopped too.")


def _learn(arguments: list[str]) -> None:
    # Out of the terminal's reach, so that it is stopped once, and only after the actor has sent its last episode.
    os.setsid()
    os.environ["TQDM_DISABLE"] = "1"  # the terminal's last line is the actor's
    if parent := multiprocessing.parent_process():
        _once_ended(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
    sys.exit(main(arguments))


def _once_ended(process: BaseProcess, action: Callable[[], None]) -> None:
    def watch() -> None:
        wait([process.sentinel])
        action()

    threading.Thread(target=watch, daemon=True).start()
