import pytest

from otptorch.cli import main


@pytest.fixture
def view(capsys):
    """Runs a command in this process, and gives what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        printed = capsys.readouterr()
        run.errors = printed.err
        return printed.out

    return run
