"""A cluster of the Dask operator for one job, with its own name and TLS key.

`KubeCluster` alone starts `dask-scheduler`, which `distributed` no longer installs, and can connect
only without TLS.
"""

import asyncio
import copy
import time
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from dask_kubernetes.operator import KubeCluster, make_cluster_spec
from distributed import Security, rpc
from kr8s.asyncio.objects import Pod, Secret, new_class

from fastpyr.cluster.private_cluster import build_tls_environment

DaskCluster = new_class("DaskCluster", "kubernetes.dask.org/v1")

KEY_DIRECTORY = "/etc/fastpyr-tls"
POLL_INTERVAL = 0.25  # seconds
SCHEDULER_TIMEOUT = 900.0  # seconds; a node may have to be added, and the image pulled
_FAILURE_REASONS = ("CrashLoopBackOff", "ImagePullBackOff", "InvalidImageName")
_TLS_ENVIRONMENT = build_tls_environment(KEY_DIRECTORY)


def adapt_cluster_spec(spec: dict[str, Any], name: str, namespace: str) -> dict[str, Any]:
    """Return a copy of a DaskCluster with this `name`, whose pods use the Secret of that name."""
    spec = copy.deepcopy(spec)
    spec["metadata"] |= {"name": name, "namespace": namespace}
    scheduler = spec["spec"]["scheduler"]
    scheduler["service"]["selector"]["dask.org/cluster-name"] = name
    _adapt_pod_spec(
        scheduler["spec"],
        name,
        ["--protocol", "tls", "--no-dashboard"],
        {"DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "['fastpyr.cluster.scheduler_routes']"},
    )
    _adapt_pod_spec(
        spec["spec"]["worker"]["spec"],
        name,
        ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        {"DASK_SCHEDULER_ADDRESS": f"tls://{name}-scheduler.{namespace}.svc:8786"},
    )
    return spec


def _adapt_pod_spec(
    pod: dict[str, Any], secret_name: str, arguments: list[str], environment: dict[str, str]
) -> None:
    container = pod["containers"][0]
    command = container.get("args", [])
    if command[:1] in (["dask-scheduler"], ["dask-worker"]):
        command = [*command[0].split("-"), *command[1:]]
    container["args"] = [*command, *arguments]  # the last value of an option counts
    environment = _TLS_ENVIRONMENT | environment
    container["env"] = [
        *(
            variable
            for variable in container.get("env") or []
            if variable["name"] not in environment
        ),
        *({"name": name, "value": value} for name, value in environment.items()),
    ]
    volume = {"name": "fastpyr-tls"}
    mount = {**volume, "mountPath": KEY_DIRECTORY, "readOnly": True}
    container.setdefault("volumeMounts", []).append(mount)
    pod.setdefault("volumes", []).append({**volume, "secret": {"secretName": secret_name}})


class PrivateKubeCluster(KubeCluster):  # type: ignore[misc]
    """Takes the arguments of `KubeCluster`. `name` is a prefix, so that jobs never share pods."""

    def __init__(
        self, name: str = "fastpyr", custom_cluster_spec: Any = None, **options: Any
    ) -> None:
        if isinstance(custom_cluster_spec, str):
            custom_cluster_spec = yaml.safe_load(Path(custom_cluster_spec).read_bytes())
        self._template = custom_cluster_spec
        if self._template:
            name = self._template["metadata"]["name"]
        self.security = Security.temporary()
        self.forwarded_dashboard_port = None
        defaults = {"quiet": True, "worker_command": "dask worker --nthreads 1"}
        super().__init__(name=f"{name}-{uuid4().hex[:8]}", **(defaults | options))

    async def _create_cluster(self) -> None:
        template = self._template or make_cluster_spec(
            name=self.name,
            image=self.image,
            n_workers=self.n_workers,
            resources=self.resources,
            env=self.env,
            worker_command=self.worker_command,
            scheduler_service_type=self.scheduler_service_type,
            idle_timeout=self.idle_timeout,
        )
        cluster = await DaskCluster(adapt_cluster_spec(template, self.name, self.namespace))
        await cluster.create()
        try:
            await self._create_secret(cluster)
            await self._wait_for_controller()
            await self._wait_for_scheduler()
            address = (await self._get_scheduler_address()).replace("tcp://", "tls://")
            self.scheduler_comm = rpc(
                address, connection_args=self.security.get_connection_args("client")
            )
            await self.scheduler_comm.identity()
        except Exception:
            await self._close()
            raise

    async def _create_secret(self, cluster: Any) -> None:
        # Kubernetes deletes the Secret with its owner.
        owner = {"apiVersion": cluster.version, "kind": cluster.kind, "name": cluster.name}
        owner["uid"] = cluster.metadata.uid
        metadata = {"name": self.name, "namespace": self.namespace, "ownerReferences": [owner]}
        keys = {"cert": self.security.tls_client_cert, "key": self.security.tls_client_key}
        secret = await Secret({"metadata": metadata, "stringData": keys})
        await secret.create()

    async def _wait_for_scheduler(self) -> None:
        """Unlike `KubeCluster`, raise if the pod cannot start."""
        labels = {"dask.org/cluster-name": self.name, "dask.org/component": "scheduler"}
        deadline = time.monotonic() + SCHEDULER_TIMEOUT
        while time.monotonic() < deadline:
            async for pod in Pod.list(namespace=self.namespace, label_selector=labels):
                if await pod.ready():
                    return
                await _check_containers(pod)
            await asyncio.sleep(POLL_INTERVAL)
        raise TimeoutError(f"the scheduler's pod was not ready after {SCHEDULER_TIMEOUT:g} s")


async def _check_containers(pod: Any) -> None:
    for status in pod.raw.get("status", {}).get("containerStatuses", []):
        reason = status["state"].get("waiting", {}).get("reason")
        if reason in _FAILURE_REASONS:
            message = f"the scheduler's pod with the image {status['image']} is in {reason}"
            if reason == "CrashLoopBackOff":
                message += ": " + " ".join([line async for line in pod.logs(tail_lines=3)])
            raise RuntimeError(message)
