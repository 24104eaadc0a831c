import pytest
from click.testing import CliRunner

from text_cache.cli import main


@pytest.mark.parametrize("group", [[], ["responses"], ["cache"]])
def test_help_cuts_off_no_description(group):
    commands = CliRunner().invoke(main, [*group, "--help"], terminal_width=78).stdout.split("Commands:")[1]
    assert "..." not in commands
