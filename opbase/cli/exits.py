"""How every command ends: 0 for success, 1 for a failed check, 2 for bad input."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, NoReturn

import typer

from opbase.cli.options import only_json_on_stdout
from opbase.core.errors import OpbaseError, Status
from opbase.core.inputs import recording_inputs

FAILED, BAD_INPUT = 1, 2


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the errors that users can mend into a message and an exit status."""

    @wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            stdout = only_json_on_stdout() if kwargs.get("as_json") else nullcontext()
            with stdout, recording_inputs():
                command(*args, **kwargs)
        except OpbaseError as error:
            is_finding = error.status in (Status.RACE, Status.DEADLOCK)
            _stop(str(error), FAILED if is_finding else BAD_INPUT)
        except BrokenPipeError:
            raise
        except OSError as error:
            _stop(f"'{error.filename}': {error.strerror}" if error.filename else str(error))
        except MemoryError:
            _stop("this computer ran out of memory; use smaller shapes, or --timing-only")
        except Exception as error:
            from opbase.frontends.plugins import describe_failure, plugin_line

            if plugin_line(error) is None:
                raise
            _stop(describe_failure(error))

    return guarded


def fail_if(failed: bool) -> None:
    """Ends with status 1, for a command that has printed which check failed."""
    if failed:
        raise typer.Exit(FAILED)


def _stop(message: str, status: int = BAD_INPUT) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(status)
