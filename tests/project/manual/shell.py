"""A real shell whose costly programs are functions of this process, so that none pays for importing torch."""

import os
import subprocess
from unittest.mock import patch

# It leaves a call in files, and waits on a pipe for the status.
STAND_IN = """#!/bin/bash
printf '%s\\0' "${0##*/}" "$@" > "$CALL/words"
env -0 > "$CALL/environment"
echo >&"$ASK"
read -r status <&"$ANSWER" || exit 70
cat "$CALL/out"
cat "$CALL/err" >&2
exit "$status"
"""


class Shell:
    """Each of `programs` takes arguments, and gives an exit status, stdout and stderr."""

    def __init__(self, folder, programs):
        self._folder, self._programs = folder, programs
        self.status = 0
        folder.mkdir()
        for name in programs:
            (folder / name).write_text(STAND_IN)
            (folder / name).chmod(0o755)

    def run(self, line):
        """Run a line in the present folder, and give all that it printed. `$?` is the last line's status."""
        (asked, ask), (answer, answered) = os.pipe(), os.pipe()
        own = {"PATH": f"{self._folder}:{os.environ['PATH']}", "CALL": self._folder, "ASK": ask}
        printed = self._folder / "printed"
        with printed.open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-c", f"(exit {self.status}); {line}"],
                env=os.environ | {name: str(value) for name, value in (own | {"ANSWER": answer}).items()},
                pass_fds=(ask, answer),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        os.close(ask)
        os.close(answer)
        with shell, os.fdopen(asked) as calls, os.fdopen(answered, "w") as answers:
            for _ in calls:
                print(self._call(), file=answers, flush=True)
        self.status = shell.returncode
        return printed.read_text("utf-8")

    def _call(self):
        words, variables = (
            (self._folder / name).read_text("utf-8").split("\0")[:-1] for name in ("words", "environment")
        )
        with patch.dict(os.environ, dict(each.split("=", 1) for each in variables), PATH=os.environ["PATH"]):
            status, out, err = self._programs[words[0]](*words[1:])
        (self._folder / "out").write_text(out, "utf-8")
        (self._folder / "err").write_text(err, "utf-8")
        return status
