"""The `keras-gpuwatch` command."""

import argparse
from collections.abc import Sequence

from keras_gpuwatch.doctor import command as doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="keras-gpuwatch")
    commands = parser.add_subparsers(required=True)
    check = commands.add_parser("doctor", help="say why the GPU is not used")
    doctor.add_arguments(check)
    return doctor.run(parser.parse_args(argv))
