"""The commands `versions`, `compare` and `report`."""

import argparse
from importlib import import_module

NAMES = ("versions", "compare", "report")


def main(name: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {name}")
    try:
        from benchmarks.regression.results import Failure

        command = import_module(f"benchmarks.regression.{name}")
        parser.description = command.__doc__
        command.add_arguments(parser)
        try:
            return command.run(parser.parse_args(argv))
        except Failure as failure:
            parser.exit(2, f"error: {failure}\n")
    except ModuleNotFoundError as error:
        parser.exit(2, f'error: {error}. Run `pip install ".[bench]"` in the checkout.\n')
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. Any workload that is listed above has been saved.\n")
