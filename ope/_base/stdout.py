"""Write a command's result to standard output."""

import os
import sys


def print_output(text: str) -> None:
    """Print and flush `text`, escaping the characters that the stream's encoding lacks.

    Raises:
        OSError: If the write fails. The stream is then discarded, so that the flush at exit cannot fail too.
    """
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
