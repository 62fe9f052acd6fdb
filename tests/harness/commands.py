"""Takes a command as far as its arguments."""

import argparse
import runpy
import sys

import pytest


class _Parsed(Exception):
    pass


def parser_of(module, arguments=()):
    """The parser of `python -m module`, once it has accepted `arguments`. Nothing else runs."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        parse(parser, *args)
        raise _Parsed(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Parsed) as stop:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", [module, *arguments])
        runpy.run_module(module, run_name="__main__")
    return stop.value.args[0]
