"""The script that PostgreSQL runs, against the agent's end of its FIFOs."""

import asyncio
import os
from contextlib import asynccontextmanager

from agent.archive.wal.command_fifo import Answer, CommandFifo
from agent.system.account import Account
from agent.wire.errors import OperationalError

NAME = "000000010000000000000003"


@asynccontextmanager
async def serving(directory, handle):
    fifo = CommandFifo(directory, "test", Account(os.geteuid(), os.getegid()), Answer.ABORT)
    fifo.open()
    task = asyncio.create_task(fifo.serve(handle))
    try:
        yield fifo, task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def start(fifo, name=NAME, path="pg_wal/RECOVERYXLOG"):
    command = "%".join(part.replace("%f", name).replace("%p", path) for part in fifo.command.split("%%"))
    return await asyncio.create_subprocess_shell(command, stderr=asyncio.subprocess.PIPE)


async def outcome(process):
    _, errors = await asyncio.wait_for(process.communicate(), 30)
    return process.returncode, errors.decode().strip()


def test_answers_become_exit_codes_and_errors_are_told_apart_from_no(tmp_path):
    answers = [Answer.DONE, Answer.NO, OperationalError("the store\nis $(down) 100%")]
    directory = tmp_path / "it's 100%f odd"
    directory.mkdir()

    async def handle(name, local_name):
        assert (name, local_name) == (NAME, "RECOVERYXLOG")
        if isinstance(answer := answers.pop(0), OperationalError):
            raise answer
        return answer

    async def main():
        async with serving(directory, handle) as (fifo, _):
            assert await outcome(await start(fifo)) == (0, "")
            assert await outcome(await start(fifo, path="/a b/$c/pg_wal/RECOVERYXLOG")) == (1, "")
            assert await outcome(await start(fifo)) == (200, "the store is $(down) 100%")
            assert await outcome(await start(fifo, name="../x")) == (200, "'../x' is not the name of a WAL file")

    asyncio.run(main())


def test_a_waiting_script_ends_when_the_agent_does_and_none_waits_afterwards(tmp_path):
    async def main():
        asked = asyncio.Event()

        async def hang(*_):
            asked.set()
            await asyncio.Event().wait()

        async with serving(tmp_path, hang) as (fifo, task):
            waiting = await start(fifo)
            await asked.wait()
            task.cancel()
            assert await outcome(waiting) == (200, f"pgpod did not answer about {NAME}")
            assert (await outcome(await start(fifo)))[0] == 200

    asyncio.run(main())


def test_a_killed_caller_leaves_no_answer_for_the_next(tmp_path):
    async def main():
        asked, release = asyncio.Event(), asyncio.Event()

        async def handle(name, _):
            if name != NAME:
                return Answer.NO
            asked.set()
            await release.wait()
            return Answer.DONE

        async with serving(tmp_path, handle) as (fifo, _):
            first = await start(fifo)
            await asked.wait()
            first.kill()
            await first.wait()
            release.set()
            assert await outcome(await start(fifo, name=NAME[:-1] + "4")) == (1, "")

    asyncio.run(main())
