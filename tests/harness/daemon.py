"""A server that a test needs: logged to a file, and never left behind."""

import ctypes
import signal
import subprocess
import time

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def _prepare_child():
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    # A shell starts a background job with SIGINT ignored, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Daemon:
    def __init__(self, argv, log, **options):
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=_prepare_child,
                **options,
            )

    @property
    def is_running(self):
        return self.process.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, what, timeout=90):
        """Gives up at once if the server ends, and shows its log."""
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert self.is_running and time.monotonic() < deadline, f"waited in vain: {what}\n{self.output()[-3000:]}"
            time.sleep(0.05)
        return result

    def kill(self):
        self.process.kill()
        self.process.wait(30)
