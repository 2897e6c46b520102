"""Runs several of clinmm's commands in one process, so that torch is imported once.

Standard input is a JSON list of command lines. Standard output is JSON too: where the packages were imported from,
and what each command printed. The first command that fails ends the process. It works with any version of clinmm.
"""

import io
import json
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

with suppress(ImportError):  # Today's `main` ends the process itself.
    from clinmm.runtime import terminal

    terminal.run_and_exit = terminal.run_command


def output_of(arguments):
    sys.argv = arguments
    with redirect_stdout(io.StringIO()) as printed:
        try:
            import_module(f"{arguments[0].replace('-', '_')}.cli").main()
        except SystemExit as ending:
            # `status` also exits with 1 when it has read everything, and finds that nothing is running.
            if ending.code and not ("status" in arguments and printed.getvalue()):
                sys.exit(f"{printed.getvalue()}\nFailed: {' '.join(arguments)}")
    return printed.getvalue()


if __name__ == "__main__":
    outputs = [output_of(arguments) for arguments in json.load(sys.stdin)]
    packages = [import_module(name).__file__ for name in ("clinmm", "clinmm_client", "clinmm_server")]
    json.dump({"packages": [str(Path(path).resolve()) for path in packages], "outputs": outputs}, sys.stdout)
