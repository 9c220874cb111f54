"""Runs `vllm.LLM` in a process of our own.

`vllm.LLM` has no public way to shut down, and it leaves its requests queued after Ctrl-C. Ending the process does
both jobs, and gives all of vLLM's memory back.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from lab.errors import InputError, import_extra

SavedLora = tuple[int, str]
"""The number by which vLLM knows a LoRA, and its folder."""
Request = tuple[list[int], dict[str, Any], SavedLora | None]
"""A prompt's ids, the arguments for its `SamplingParams`, and its LoRA."""

# The process gets this long to end after each signal.
_SECONDS_TO_STOP = 10
# An error message stays a few lines long. The log has the rest.
_MAX_REASON_LENGTH = 700
# vLLM raises errors with these words when the real error was in another of its processes.
_POINTS_ELSEWHERE = re.compile("root cause", re.IGNORECASE)
_LOGGED_ERROR = re.compile(r"\bERROR\b.*?\] ([\w.]*(?:Error|Exception): .+)")


class VllmError(InputError):
    """vLLM failed, and its process has been stopped."""


class Server:
    """Makes every call that we make to vLLM. It lives in vLLM's process."""

    def start(self, arguments: Mapping[str, Any]) -> int:
        """Start vLLM, and return the length of the longest row that it takes."""
        self._llm = import_extra("vllm", "vllm").LLM(**arguments)
        return self._llm.model_config.max_model_len

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """Give each request's new tokens, including its stop token."""
        sampling_params = import_extra("vllm", "vllm").SamplingParams
        lora_request = import_extra("vllm.lora.request", "vllm").LoRARequest
        prompts = []
        sampling = []
        loras: list[Any] = []
        for ids, settings, lora in requests:
            prompts.append({"prompt_token_ids": ids})
            sampling.append(sampling_params(**settings))
            if lora is None:
                loras.append(None)
            else:
                number, folder = lora
                loras.append(lora_request(str(number), number, folder))
        outputs = self._llm.generate(prompts, sampling, lora_request=loras, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def sleep(self) -> None:
        self._llm.sleep(level=1)

    def wake_up(self) -> None:
        self._llm.wake_up()


class VllmProcess:
    """Our end of the process. The process ends on `stop`, after any failed or interrupted call, and at exit."""

    def __init__(self) -> None:
        # With vLLM's engine in the same process as `LLM`, its errors arrive as they were raised.
        defaults = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
        environment = defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._connection, child_end = Pipe()
        with child_end, tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.log = Path(log.name)
        self._end = weakref.finalize(self, _end, self._process, self._connection)
        self._delete_log = weakref.finalize(self, self.log.unlink, missing_ok=True)

    @property
    def running(self) -> bool:
        return self._end.alive and self._process.poll() is None

    def stop(self) -> None:
        self._end()

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of `Server` in the process, and return its result."""
        try:
            self._connection.send((method, arguments))
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            error = self._logged_error() or _describe_exit(self._process.returncode)
        except BaseException:
            # The caller is about to delete the LoRA folders that the queued requests name.
            self.stop()
            raise
        if error is None:
            return result
        self.stop()
        if _POINTS_ELSEWHERE.search(error):
            error = self._logged_error() or error
        self._delete_log.detach()
        reason = " ".join(error.split())[:_MAX_REASON_LENGTH].rstrip(".")
        outcome = "did not start" if method == "start" else "failed"
        raise VllmError(f"vLLM {outcome}: {reason}. Its log is {self.log}")

    def _logged_error(self) -> str | None:
        """Find the last error in vLLM's log that is a cause, and not a pointer to one."""
        errors = _LOGGED_ERROR.findall(self.log.read_text(errors="replace"))
        causes = [error for error in errors if not _POINTS_ELSEWHERE.search(error)]
        return causes[-1] if causes else None


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed, perhaps for lack of main memory"
    return f"its process ended with code {code}"


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    """End the process and the workers that it started. Their GPU memory is free only once they are gone."""
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
        _, workers = psutil.wait_procs(workers, _SECONDS_TO_STOP)
    connection.close()


def _serve(connection: Connection) -> None:
    """Answer calls until the other end closes, which it also does if its process is killed."""
    server = Server()
    answer: tuple[str | None, Any]
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                answer = (None, getattr(server, method)(*arguments))
            except Exception as error:
                traceback.print_exc()
                answer = (f"{type(error).__name__}: {error}", None)
            connection.send(answer)


if __name__ == "__main__":
    # If vLLM's workers inherited the connection, it would stay open after this process had died.
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
