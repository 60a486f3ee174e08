"""A mistake in a user's code, shown at their file and line."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchbed.observer.levers import LeverRefused
from benchbed.observer.places import is_ours, is_users
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.failures import failure_of


@contextmanager
def blamed() -> Iterator[None]:
    """Turns an exception into the case's failure, and logs it without benchbed's frames."""
    try:
        yield
    except CaseFailed:
        raise
    except (Exception, SystemExit) as error:
        print(_without_our_frames(error)[1], file=sys.stderr)
        raise failure_in_code(error) from None


def _without_our_frames(error: BaseException) -> tuple[list[traceback.FrameSummary], str]:
    summary = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in summary.stack if not is_ours(frame.filename)]
    summary.stack = traceback.StackSummary.from_list(frames)
    return frames, "".join(summary.format(chain=False))


def failure_in_code(error: BaseException) -> CaseFailed:
    if isinstance(error, CaseFailed):
        return error
    if isinstance(error, LeverRefused):
        return CaseFailed(Status.UNSUPPORTED, str(error))
    frames, text = _without_our_frames(error)
    failure = failure_of(error)
    # From the text, since a loader's process and TensorFlow put their frames in the message.
    places = re.findall(r'File "([^"]+)", line (\d+)', text)
    places = [(file, line) for file, line in places if is_users(file) and "__autograph" not in file]
    what = failure.reason
    if isinstance(error, SystemExit):
        what = _why_it_exited(error, frames)
    elif 'File "' in str(error) and failure.status != Status.OUT_OF_MEMORY:
        what = text.strip().rpartition("\n")[2].strip()[:500]
    where = f"{Path(places[-1][0]).name}:{places[-1][1]}: " if places else ""
    return CaseFailed(failure.status, where + what)


def _why_it_exited(ending: SystemExit, frames: list[traceback.FrameSummary]) -> str:
    folders_and_files = {part for frame in frames for part in Path(frame.filename).parts[-2:]}
    if folders_and_files & {"argparse.py", "optparse.py", "click", "absl"}:
        return (
            "this line parses the command line, but a subject gets no arguments. Move it under "
            '`if __name__ == "__main__":`, or pass the arguments as a list: `parse_args([...])`.'
        )
    return f"the code called sys.exit({ending.code!r}), which a subject must not do"
