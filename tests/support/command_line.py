"""Running the command line in this process."""

from dpt.cli import main


def succeed(capsys, *words):
    """Run a command that must succeed, and return what it wrote to stdout and stderr."""
    status = main([str(word) for word in words])
    out, err = capsys.readouterr()
    assert status == 0, err
    return out, err


def fail(capsys, *words):
    """Run a command that must fail with one line of error, and return that line."""
    try:
        status = main([str(word) for word in words])
    except SystemExit as stop:
        status = stop.code
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Compiling")]
    assert status and len(lines) == 1 and "error: " in lines[0], lines
    return lines[0]
