import os

from tests.support.processes import run_python


def test_only_results_reach_stdout():
    code = """
        import os, subprocess, sys
        import click
        from cache_core.console import ModelCommand, print_result

        @click.command(cls=ModelCommand)
        def command():
            print("a banner")
            print("an early handler", file=sys.__stdout__)
            os.write(1, b"a native library")
            subprocess.run([sys.executable, "-c", "print('a child')"])
            print_result("the result")

        command([], standalone_mode=False)
        print("afterwards")
    """
    assert run_python(code) == "the result\nafterwards\n"


def test_with_stderr_closed_results_are_printed_and_messages_are_not():
    code = """
        import sys
        from cache_core.console import Program

        @(program := Program()).command()
        def run():
            print("a message", sys.stderr.isatty(), file=sys.stderr)
            print("the result")

        program(["run"])
    """
    assert run_python(code, preexec_fn=lambda: os.close(2)) == "the result\n"
