"""Clusters that users start themselves: other Python versions, lost workers, and TLS."""

import os
import socket
import ssl
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress

import pytest
from distributed import Client, LocalCluster, Security

from fastpyr.cluster import dask_executor
from fastpyr.cluster.executors import cancel_event
from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError
from tests.helpers.servers import (
    LOOPBACK,
    LOOPBACK_ARGUMENTS,
    SCRIPTS_DIRECTORY,
    find_free_ports,
    run_process,
    wait_for_port,
)

NEXT_PYTHON = sys.hexversion + (1 << 16)


@pytest.fixture
def cluster():
    with LocalCluster(n_workers=1, processes=False, protocol="tcp://", **LOOPBACK) as local_cluster:
        yield local_cluster


def test_driver_on_other_python_is_rejected_at_start(client, monkeypatch):
    monkeypatch.setattr(sys, "hexversion", NEXT_PYTHON)
    message = rf"tcp://.* runs Python 3\.{sys.version_info.minor}, but this is Python 3\."
    with connect(client=client) as runner, pytest.raises(InputError, match=message):
        runner.scale_out()


def test_worker_that_joins_with_other_python_unpickles_no_work(client, monkeypatch):
    class CrashWhenUnpickled:
        def __reduce__(self):
            return os._exit, (11,)

    with connect(client=client) as runner:
        runner.scale_out()
        monkeypatch.setattr(sys, "hexversion", NEXT_PYTHON)
        monkeypatch.setattr(dask_executor, "get_build_id", dask_executor.get_build_id.__wrapped__)
        with pytest.raises(InputError, match=r"worker .* on Python 3\.\d+, but this is"):
            list(runner.run(CrashWhenUnpickled(), [0]))


def test_probe_fails_when_only_worker_dies(monkeypatch, caplog):
    monkeypatch.setattr(dask_executor, "REPLACEMENT_TIMEOUT", 0.1)
    monkeypatch.setattr(dask_executor, "SLOT_COUNT_LIFETIME", 0.1)
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        worker = SCRIPTS_DIRECTORY / "dask", "worker", cluster.scheduler_address, "--no-nanny"
        with (
            run_process(*worker, *LOOPBACK_ARGUMENTS),
            connect(scheduler=cluster.scheduler_address) as runner,
        ):
            runner.scale_out()
            with pytest.raises(ConnectionError, match="all workers died"):
                runner.run_on_each_host(lambda: os._exit(1))
    assert "lost all its workers" in caplog.text


def test_wait_for_lost_result_is_cancellable(cluster):
    event = threading.Event()
    with connect(scheduler=cluster.scheduler_address) as runner, cancel_event.set(event):
        runner.scale_out()
        executor = runner._executor
        with executor.share_work(lambda shard, heartbeat: shard, "test") as work:
            cluster.scale(0)
            cluster.sync(cluster._correct_state)
            task = executor.submit(work, 0, 10, False, False)
            event.set()
            with pytest.raises(CancelledError):
                executor.get_result(task)


def test_broken_tls_connection_does_not_affect_another_on_user_scheduler(tmp_path):
    security = Security.temporary()

    def is_isolated():
        def create_socket_pair():
            client_context = security.get_connection_args("client")["ssl_context"]
            server_context = security.get_listen_args("scheduler")["ssl_context"]
            client_socket, server_socket = socket.socketpair()
            with ThreadPoolExecutor(1) as pool:
                server = pool.submit(server_context.wrap_socket, server_socket, server_side=True)
                client_end = client_context.wrap_socket(client_socket)
                return server.result(), client_end

        broken, broken_peer = create_socket_pair()
        healthy, healthy_peer = create_socket_pair()
        with broken, healthy, healthy_peer:
            broken_peer.close()
            with suppress(OSError):
                broken.send(b"x")
            healthy.setblocking(False)
            try:
                healthy.recv_into(bytearray(1))
            except OSError as error:
                return isinstance(error, ssl.SSLWantReadError)

    (tmp_path / "cert").write_text(security.tls_client_cert)
    (tmp_path / "key").write_text(security.tls_client_key)
    [port] = find_free_ports(1)
    keys = "--tls-ca-file", "cert", "--tls-cert", "cert", "--tls-key", "key"
    scheduler = SCRIPTS_DIRECTORY / "dask", "scheduler", "--protocol", "tls", "--port", port
    worker = SCRIPTS_DIRECTORY / "dask", "worker", f"tls://127.0.0.1:{port}", "--no-nanny"
    with (
        run_process(*scheduler, *keys, *LOOPBACK_ARGUMENTS, cwd=tmp_path),
        run_process(*worker, *keys, *LOOPBACK_ARGUMENTS, cwd=tmp_path),
    ):
        wait_for_port(port)
        with (
            Client(f"tls://127.0.0.1:{port}", security=security, set_as_default=False) as client,
            connect(client=client) as runner,
        ):
            assert list(runner.run(lambda shard, heartbeat: is_isolated(), [0])) == [(0, True)]
            assert client.run_on_scheduler(is_isolated)
            assert is_isolated()
