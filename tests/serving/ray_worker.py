"""What each of the local Ray's workers does first."""

from ray._common import tls_utils


def set_up():
    """Each of Serve's replicas listens on every interface, and no setting prevents that."""
    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
