"""The command group. Subcommands import their heavy dependencies only when they run."""

from importlib import import_module
from typing import Any

import click

COMMANDS = (
    "extract",
    "info",
    "show",
    "verify",
    "repair",
    "diff",
    "remove",
    "vacuum",
    "copy",
    "import",
    "link",
    "export",
    "serve",
    "mirror",
    "dataset",
    "train-concepts",
    "borrow-concepts",
    "train",
    "caption",
    "evaluate",
)
EXIT_INTERRUPTED = 130


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = "import_" if cmd_name == "import" else cmd_name.replace("-", "_")
        command: click.Command = import_module(f"featshard.cli.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from featshard.store.errors import FeatshardError
        from featshard.store.installation import explaining_missing_packages

        try:
            with explaining_missing_packages():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except FeatshardError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(message) from error
        except KeyboardInterrupt:
            click.echo("Interrupted. Nothing in the store or the run is lost; run the same command again.", err=True)
            ctx.exit(EXIT_INTERRUPTED)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="featshard")
def main() -> None:
    """Extract image features once and keep them in LMDB shards that any team can read."""
