import io
import sys

import pytest

from hyperloss._io.progress import progress_bar


@pytest.mark.parametrize(
    ("is_terminal", "redraws"), [(False, range(9, 12)), (True, range(500, 602))]
)
def test_a_log_file_gets_one_redraw_a_minute(is_terminal, redraws, monkeypatch):
    stream, clock = io.StringIO(), [0.0]
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with progress_bar("work", 600, True) as bar:
        for _ in range(600):
            clock[0] += 1
            bar.update()
    assert stream.getvalue().count("work") in redraws
