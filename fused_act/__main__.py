"""`python -m fused_act info | check | bench`."""

import argparse
import sys

from ._cli import bench, diagnostics


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fused_act")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="what is built and usable")
    commands.add_parser("check", help="gradcheck and parity with torch on this machine")
    bench.add_arguments(commands.add_parser("bench", help="throughput against the native ops"))
    options = parser.parse_args()
    if options.command != "bench":
        return diagnostics.info() if options.command == "info" else diagnostics.check()
    try:
        return bench.run(options)
    except (ValueError, RuntimeError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
