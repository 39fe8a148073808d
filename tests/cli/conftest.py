import pytest

from lerobot_rl.cli.main import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, checks its exit status, and returns its output or else its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert actual == status, printed.err
        return printed.err[printed.err.rindex("error: ") :] if status == 1 else printed.out

    return run
