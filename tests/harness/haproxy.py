"""HAProxy's configuration for standing in for a Service."""


def round_robin(listen, addresses):
    """Each request goes to the next member, whether or not that one is alive."""
    servers = "".join(f"    server member-{number} {address}\n" for number, address in enumerate(addresses))
    return f"""
listen api
    mode http
    bind {listen}
    timeout connect 2s
    timeout client 5m
    timeout server 5m
    option http-server-close
    balance roundrobin
{servers}"""
