import json

from typer.testing import CliRunner

from composer_masking.cli import app
from tests.hosts.composer.support.foundry import example


def run(command, hub, name, *arguments):
    return CliRunner().invoke(app, [command, *example(hub, name), *map(str, arguments)])


def report(command, hub, name, *arguments, status=0):
    result = run(command, hub, name, "--json", *arguments)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
