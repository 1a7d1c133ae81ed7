"""A run in Jupyter: one output that is redrawn in place, with the latest lines and a bar."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from html import escape
from importlib import import_module
from typing import Any

_LINES_SHOWN = 12
_LINES_KEPT = 500

_panel: ContextVar["Panel | None"] = ContextVar("panel", default=None)


def current_panel() -> "Panel | None":
    """The output of the run in progress, if that is in a notebook."""
    return _panel.get()


@contextmanager
def showing_in_notebook() -> Iterator[None]:
    """In a kernel, gather the block's progress and messages in one output, which runs within it share."""
    ipython = sys.modules.get("IPython")
    if current_panel() or not hasattr(ipython and ipython.get_ipython(), "kernel"):
        yield
        return
    panel, logger = Panel(), logging.getLogger("rec")
    with ExitStack() as undo:
        undo.callback(_panel.reset, _panel.set(panel))
        undo.callback(panel.close)
        # A handler of the root says nothing of the user's wishes, since importing FBGEMM adds one.
        if not (logger.handlers or logger.level or logger.isEnabledFor(logging.INFO)):
            undo.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
            logger.addHandler(handler := _Messages(panel))
            logger.setLevel(logging.INFO)
            undo.callback(logger.removeHandler, handler)
            undo.callback(logger.setLevel, logging.NOTSET)
        yield


class Panel:
    """Jupyter draws this through its `_repr_mimebundle_`."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._status = ""
        self._fraction: float | None = None
        self._output: Any = None
        self._pid = os.getpid()

    def say(self, line: str) -> None:
        self._lines.append(line)
        self._draw()

    def show(self, text: str, fraction: float | None) -> None:
        self._status, self._fraction = text, fraction
        self._draw()

    def close(self) -> None:
        """Take the bar away."""
        if self._status:
            self.show("", None)

    def _draw(self) -> None:
        if os.getpid() != self._pid:  # A forked worker must not use the kernel's sockets.
            return
        if self._output is None:
            self._output = import_module("IPython.display").display(self, display_id=True)
        else:
            self._output.update(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        lines = list(self._lines)
        earlier, latest = "\n".join(lines[:-_LINES_SHOWN]), "\n".join(lines[-_LINES_SHOWN:])
        html = f"<pre>{escape(latest)}</pre>"
        if earlier:
            html = f"<details><summary>Earlier lines</summary><pre>{escape(earlier)}</pre></details>{html}"
        if self._status:
            value = "" if self._fraction is None else f' value="{self._fraction:.3f}"'
            html += f"<progress{value}></progress> <code>{escape(self._status)}</code>"
        return {"text/html": html, "text/plain": f"{latest}\n{self._status}".strip()}


class _Messages(logging.Handler):
    """Warnings go their usual way, so that they do not scroll out of sight."""

    def __init__(self, panel: Panel) -> None:
        super().__init__()
        self._panel = panel

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self._panel.say(self.format(record))
        else:
            logging.root.handle(record)
