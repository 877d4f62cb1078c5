"""Which sidecar a pod has, and where to ask it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sidecar:
    name: str
    ready_url: str
    quit_url: str | None = None
    annotation: str | None = None
    """The annotation that its injector adds.

    A request for injection, such as `sidecar.istio.io/inject`, is no proof.
    """
    quit_advice: str = "check PGPOD_PROXY_QUIT_URL"


# Istio comes before Envoy, since its sidecar answers on Envoy's port too.
KNOWN_SIDECARS = (
    Sidecar(
        "istio",
        "http://127.0.0.1:15021/healthz/ready",
        "http://127.0.0.1:15020/quitquitquit",
        "sidecar.istio.io/status",
    ),
    Sidecar(
        "linkerd",
        "http://127.0.0.1:4191/ready",
        "http://127.0.0.1:4191/shutdown",
        "linkerd.io/proxy-version",
        "annotate the pod with config.linkerd.io/proxy-admin-shutdown: enabled",
    ),
    Sidecar("envoy", "http://127.0.0.1:15000/ready", "http://127.0.0.1:15000/quitquitquit"),
)


def named_sidecar(setting: str) -> Sidecar | None:
    """Returns the sidecar for a value of PGPOD_PROXY, which is a kind or a readiness URL."""
    if setting == "none":
        return None
    return next((known for known in KNOWN_SIDECARS if known.name == setting), Sidecar("the proxy", setting))


def injected_sidecar(annotations: str) -> Sidecar | None:
    """From the downward API's file, which has one `key="value"` on each line."""
    keys = {line.partition("=")[0].strip() for line in annotations.split("\n")}
    return next((known for known in KNOWN_SIDECARS if known.annotation in keys), None)
