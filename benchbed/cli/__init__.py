"""The command line."""

import os
import signal
import sys

STARTING_ENVIRONMENT = dict(os.environ)  # a watched command gets it as it was


def main() -> None:
    os.environ["MPLBACKEND"] = "Agg"
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run() -> None:
    # Imported here, so that Ctrl-C during the imports is as quiet as at any other time.
    from benchbed.cli.commands import create_app
    from benchbed.spec import BenchbedError
    from benchbed.store.secrets import remember_words
    from benchbed.supervisor.console import warn

    remember_words(sys.argv[1:])  # an error may quote them before they have become a sweep
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # for terminals without ± or µ
    try:
        create_app(sys.argv[1:2])(prog_name="benchbed")
    except (BenchbedError, OSError) as error:
        warn(f"error: {error}")
        sys.exit(2)
