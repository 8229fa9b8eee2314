"""The body of a child process that sends itself a signal. It is a module of its own so that the child can import it."""

import itertools
import os
import signal
from importlib import import_module

from opscorrect.cli import main


def run_signaled_command(signal_number, method, call_number, arguments):
    """Run a command, and raise the signal on that call of `method`, which is (module, class, name)."""
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    module_name, class_name, method_name = method
    owner = getattr(import_module(module_name), class_name)
    original = getattr(owner, method_name)
    call_counter = itertools.count(1)

    def count_call(*arguments, **options):
        if next(call_counter) == call_number:
            os.kill(os.getpid(), signal_number)
        return original(*arguments, **options)

    setattr(owner, method_name, count_call)
    main(arguments)
