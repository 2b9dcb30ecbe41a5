"""The cluster that a job starts for itself accepts only that job's processes."""

import asyncio
import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import dask
import psutil
import pytest
from distributed import Security
from distributed.comm import connect as connect_comm

from fastpyr.cluster.private_cluster import SharedKeySecurity
from fastpyr.cluster.runner import connect

USER_TLS_CONFIG = {
    "distributed.comm.require-encryption": True,
    "distributed.comm.tls.ca-file": "absent.pem",
    "distributed.comm.tls.client.cert": "absent.pem",
    "distributed.comm.tls.min-version": 1.3,
    "distributed.scheduler.dashboard.tls.cert": "absent.pem",
}


def get_listening_ports(pid):
    connections = psutil.Process(pid).net_connections()
    return {connection.laddr for connection in connections if connection.status == "LISTEN"}


def is_accepted(address, security):
    async def open_comm():
        comm = await connect_comm(address, timeout=1, **security.get_connection_args("client"))
        await comm.close()

    try:
        # A plain TCP client would wait forever for Dask's handshake.
        asyncio.run(asyncio.wait_for(open_comm(), 2))
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def private_cluster(tmp_path_factory):
    """Yield the job's security, and the addresses that its processes listen on."""
    config_path = tmp_path_factory.mktemp("dask") / "dask.json"
    earlier_ports = get_listening_ports(os.getpid())
    with pytest.MonkeyPatch.context() as monkeypatch, connect(workers=1) as runner:
        with dask.config.set(USER_TLS_CONFIG):
            comm_config = {"distributed": {"comm": dask.config.get("distributed.comm")}}
            config_path.write_text(json.dumps(comm_config))
            monkeypatch.setenv("DASK_CONFIG", str(config_path))  # for the workers
            runner.scale_out()
        [(_, worker_pid)] = runner.run(lambda shard, heartbeat: os.getpid(), [0])
        ports = get_listening_ports(os.getpid()) - earlier_ports | get_listening_ports(worker_pid)
        yield runner._executor._client.security, ports


def test_only_scheduler_and_worker_listen(private_cluster):
    security, ports = private_cluster
    assert [ip for ip, _ in ports] == ["127.0.0.1"] * 2
    assert all(is_accepted(f"tls://{ip}:{port}", security) for ip, port in ports)


@pytest.mark.parametrize("credentials", ["none", "other key", "certificate"])
def test_other_clients_are_rejected(private_cluster, credentials):
    scheme, security = {
        "none": ("tcp", Security(require_encryption=False)),
        "other key": ("tls", SharedKeySecurity(bytes(32))),
        "certificate": ("tls", Security.temporary()),
    }[credentials]
    _, ports = private_cluster
    assert not any(is_accepted(f"{scheme}://{ip}:{port}", security) for ip, port in ports)


def create_socket_pair():
    security = SharedKeySecurity(bytes(32))
    client_context = security.get_connection_args("client")["ssl_context"]
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_socket, server_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(server_context.wrap_socket, server_socket, server_side=True)
        return client_context.wrap_socket(client_socket), server.result()


def test_broken_connection_does_not_affect_another():
    broken, broken_peer = create_socket_pair()
    healthy, healthy_peer = create_socket_pair()
    with broken, healthy, healthy_peer:
        broken_peer.close()
        with pytest.raises(OSError, match=r"Broken pipe|EOF"):
            broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv_into(bytearray(1))
