"""The network: links that can be cut one way, and calls whose request or reply is lost, late or doubled."""

import math
from dataclasses import dataclass
from urllib.parse import parse_qsl

import orjson

from agent.client import CLUSTER_HEADER, CallFailed, Reply
from probes.diagnosis import Diagnosis, Verdict
from tests.simulation.scheduler import settle

STORE = "store"
"""The host of the control plane: the API server, or the operator."""
TOKEN = "the-token"
NEVER = math.inf


@dataclass
class Fate:
    """What befalls one call, in seconds on top of the link's latency. `NEVER` loses it."""

    request_delay: float = 0
    reply_delay: float = 0
    repeat_after: float | None = None


@dataclass
class Message:
    sender: object
    """The process."""
    to: str
    what: str
    """A peer's path; or "lease read", "lease write", "list", "label" or "question" for the control plane."""
    body: object = None
    sent_at: float = 0
    last_record: object = None
    """Of the sender's WAL, at that moment."""


class Link:
    """For connections that one host opens to another. The other way has a link of its own."""

    def __init__(self, chance, stream_chance):
        self.chance, self._stream_chance = chance, stream_chance
        self.mend()

    def mend(self):
        self.is_api_cut = self.is_postgres_cut = self.loses_replies = False
        self.unreliability = 0
        """The share of calls that are lost, late or doubled."""
        self.stream_delay = self.watch_delay = 0

    def latency(self):
        share = self.chance.random()
        return 0.0005 + 0.003 * share if share < 0.97 else share - 0.96

    def stream_latency(self):
        return self.stream_delay + 0.0005 + 0.003 * self._stream_chance.random()

    def fate(self):
        if not self.unreliability or self.chance.random() > self.unreliability:
            return _ON_TIME
        delay = self.chance.choice((0.3, 1, 3, 10)) * self.chance.random()
        fates = Fate(NEVER), Fate(0, NEVER), Fate(delay), Fate(0, delay), Fate(repeat_after=delay)
        return self.chance.choice(fates)


_ON_TIME = Fate()


class Network:
    def __init__(self, world):
        self._world = world
        self.links = {}
        self.names = {}
        """The pod that each host name leads to."""
        self.interceptors = []
        """Each is given every `Message`, and may return its `Fate`."""

    def link(self, source, target):
        if not (link := self.links.get((source, target))):
            chances = (self._world.chance(kind, source, target) for kind in ("calls", "stream"))
            link = self.links[source, target] = Link(*chances)
        return link

    def resolve(self, address):
        return self.names.get(address.partition(":")[0])

    def reaches_postgres(self, pod, other):
        return bool(other and other.is_on and not self.link(pod.host, other.host).is_postgres_cut)

    async def exchange(self, message, deliver, timeout, timed_out):
        """`deliver(answer)` runs at the other end, and calls `answer(result, error)` when it has one.

        `timed_out(never_sent)` makes the error for a call that got no reply.
        """
        process, scheduler = message.sender, self._world.scheduler
        link, future = self.link(process.pod.host, message.to), process.loop.create_future()
        message.sent_at, message.last_record = scheduler.now, process.volume.data and process.volume.data.wal[-1]
        fates = (intercept(message) for intercept in tuple(self.interceptors))
        fate = next(filter(None, fates), None) or link.fate()
        # On a connection that was kept open, the caller cannot tell that its request went nowhere.
        never_sent = link.is_api_cut and link.chance.random() < 0.7

        def answer(result=None, error=None):
            if fate.reply_delay != NEVER:
                scheduler.after(link.latency() + fate.reply_delay, arrive, result, error)

        def arrive(result, error):
            if not link.loses_replies and not link.is_api_cut:
                settle(future, result, error)

        if fate is not _ON_TIME:
            self._world.trace.note(process.pod.host, "[network] %s to %s: %s", message.what, message.to, fate)
        if not link.is_api_cut and fate.request_delay != NEVER:
            scheduler.after(link.latency() + fate.request_delay, deliver, answer)
            if fate.repeat_after is not None:
                scheduler.after(link.latency() + fate.repeat_after, deliver, lambda result=None, error=None: None)
        return await process.within(timeout, future, lambda: timed_out(never_sent))


def call_failed(verdict, host, never_sent):
    return CallFailed(Diagnosis(verdict, host, 8000, may_be_in_mesh=False), never_sent=never_sent)


class FakeNetwork:
    """The agent's `Network`."""

    def __init__(self, process):
        self._process, self._world = process, process.world

    async def wait_for_proxy(self, on_waiting):
        pass

    async def call(self, method, address, path, body=None, *, timeout, headers=None):
        network, host = self._world.network, address.partition(":")[0]
        pod = network.resolve(address)
        if not pod:
            raise call_failed(Verdict.NO_SUCH_NAME, host, True)
        content = orjson.dumps(body) if body is None or isinstance(body, dict) else body.model_dump_json().encode()
        message = Message(self._process, pod.host, path.partition("?")[0], content)

        def deliver(answer):
            if pod.process and pod.process.api:
                pod.process.serve(Request(method, path, content, headers), message, answer)
            elif pod.is_on:
                answer(error=call_failed(Verdict.REFUSED, host, not is_repeated))

        # A refusal proves that nothing was obeyed, unless the call is to be delivered once more.
        is_repeated = bool(network.link(self._process.pod.host, pod.host).unreliability or network.interceptors)
        return await network.exchange(
            message,
            deliver,
            timeout,
            lambda never_sent: call_failed(Verdict.DROPPED if never_sent else Verdict.SILENT, host, never_sent),
        )

    async def post_to_url(self, url, body, *, token, timeout):
        def deliver(answer):
            if word := self._world.operator.answer(self._process, body):
                answer(Reply(200, word, {}))
            else:
                answer(error=call_failed(Verdict.REFUSED, STORE, True))

        message = Message(self._process, STORE, "question", body)
        return await self._world.network.exchange(
            message, deliver, timeout, lambda never_sent: call_failed(Verdict.DROPPED, STORE, never_sent)
        )

    async def postgres_answers(self, endpoint, timeout):
        process, network = self._process, self._world.network
        future, pod = process.loop.create_future(), network.resolve(endpoint)
        deadline = self._world.now + timeout

        def arrive():
            server = pod.server
            if network.reaches_postgres(process.pod, pod) and not (server and server.hangs_new_connections):
                settle(future, bool(server and server.is_alive))
            elif self._world.now < deadline:
                self._world.scheduler.after(timeout / 5, arrive)

        if not pod:
            return False
        self._world.scheduler.after(network.link(process.pod.host, pod.host).latency(), arrive)
        try:
            return await process.within(timeout, future, TimeoutError)
        except TimeoutError:
            return False

    def ips_of(self, address):
        return ()


class Request:
    """As much of aiohttp's request as the handlers use."""

    transport = None
    answered_at = NEVER

    def __init__(self, method, target, body, headers=None):
        self.method, self.body = method, body
        self.path, _, query = target.partition("?")
        self.query = dict(parse_qsl(query)) if query else {}
        self.headers = {"Authorization": f"Bearer {TOKEN}", CLUSTER_HEADER: "sim", **(headers or {})}
        self.content_length = len(body)
        self.content = _Content(body)


class _Content:
    def __init__(self, body):
        self._unread = body

    async def readany(self):
        chunk, self._unread = self._unread, b""
        return chunk
