"""Running a command that has a console, and following it through its socket."""

import re
import threading
from concurrent.futures import Future

from lerobot_rl.cli.main import main
from lerobot_rl.testing.waiting import PATIENCE, until
from tests.console.endless import ARGUMENTS

SIM = [*ARGUMENTS, "countdown=0", "console=true"]


class Running:
    """A command on a thread of this process."""

    def __init__(self, capsys, arguments):
        self._capsys, self._printed, self._status = capsys, "", Future()
        capsys.readouterr()
        threading.Thread(target=self._run, args=[arguments], daemon=True).start()
        until(lambda: "\n" in self.output() or (self._status.done() and self.finish()))
        self.address = re.match(r"The console is at (\S+)\n", self.output())[1]

    def _run(self, arguments):
        try:
            self._status.set_result(main(arguments))
        except BaseException as error:
            self._status.set_exception(error)

    def output(self):
        self._printed += "".join(self._capsys.readouterr())
        return self._printed

    def finish(self, status=0):
        assert self._status.result(PATIENCE) == status, self.output()
        return self.output()


def steps_pass(page, count=3):
    before = page.wait_for()["steps"]
    return page.wait_for(lambda state: state["steps"] >= before + count)


def playing(page, number):
    return page.wait_for(lambda state: state["episode"]["number"] == number and state["episode"]["steps"] > 1)
