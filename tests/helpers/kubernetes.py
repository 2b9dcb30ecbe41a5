"""A stand-in for the Kubernetes API on loopback, which runs pods as local processes.

The pod specifications come from the Dask operator's own functions. What Kubernetes would provide
is mapped to this machine: volumes to directories, and the pod network to loopback ports.
"""

import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from urllib.request import urlopen

from dask_kubernetes.operator.controller import controller

from tests.helpers.servers import SCRIPTS_DIRECTORY, find_free_ports, run_process

NAMESPACE = "jobs"
MISSING_IMAGE = "missing"


class LocalKubernetes:
    """Holds one DaskCluster at a time."""

    def __init__(self, directory):
        self.directory = directory
        self.comm_port, self.http_port = find_free_ports(2)
        self.objects = {}  # by plural kind
        self.created_names = []
        self.processes = []
        self._stack = ExitStack()

    def handle_request(self, method, kind, body):
        if method == "POST":
            self._create_object(kind, body)
        elif method == "PATCH" and kind == "daskworkergroups":
            self.objects[kind] |= body
            self.start_workers(body["spec"]["worker"]["replicas"])
        elif method == "DELETE" and kind == "daskclusters":
            self.delete_cluster()
            return {}
        return self._get_scheduler_pod() if kind == "pods" else self.objects.get(kind)

    def _create_object(self, kind, body):
        assert {"apiVersion", "kind"} <= body.keys()
        self.objects[kind] = body
        name = body["metadata"]["name"]
        if kind == "daskclusters":
            self.created_names.append(name)
            body["metadata"]["uid"] = f"uid-{name}"
            body["status"] = {"phase": "Running"}
            self.objects["daskworkergroups"] = controller.build_default_worker_group_spec(
                name, body["spec"]["worker"], {}, {}
            )
        elif kind == "secrets":
            assert body["metadata"]["ownerReferences"][0]["uid"] == f"uid-{name}"
            self._start_scheduler(name, self.objects["daskclusters"]["spec"]["scheduler"])

    def _start_scheduler(self, name, spec):
        deployment = controller.build_scheduler_deployment_spec(name, spec["spec"], {}, {})
        assert spec["service"]["selector"].items() <= deployment["metadata"]["labels"].items()
        service = controller.build_scheduler_service_spec(name, spec["service"], {}, {})
        service["spec"] |= {"type": "LoadBalancer"}
        service["spec"]["ports"][0]["port"] = self.comm_port
        service["status"] = {"loadBalancer": {"ingress": [{"ip": "127.0.0.1"}]}}
        self.objects["services"] = service
        if spec["spec"]["containers"][0]["image"] != MISSING_IMAGE:
            ports = "--port", self.comm_port, "--dashboard-address", f"127.0.0.1:{self.http_port}"
            self._start_pod(deployment, *ports)

    def start_workers(self, count):
        cluster = self.objects["daskclusters"]
        name = cluster["metadata"]["name"]
        pod_spec = cluster["spec"]["worker"]["spec"]
        for index in range(count):
            self._start_pod(
                controller.build_worker_deployment_spec(
                    f"{name}-default", NAMESPACE, name, str(index), pod_spec, {}, {}
                )
            )

    def _start_pod(self, deployment, *extra_arguments):
        pod = deployment["spec"]["template"]["spec"]
        [container] = pod["containers"]
        [volume] = pod["volumes"]
        [mount] = container["volumeMounts"]
        secret = self.objects["secrets"]
        assert mount["name"] == volume["name"]
        assert volume["secret"]["secretName"] == secret["metadata"]["name"]
        volume_directory = self.directory / deployment["metadata"]["name"]
        volume_directory.mkdir()
        for name, text in secret["stringData"].items():
            (volume_directory / name).write_text(text)
        service_address = f"{self.objects['services']['metadata']['name']}.{NAMESPACE}.svc:8786"

        def localize_value(value):
            value = value.replace(mount["mountPath"], str(volume_directory))
            value = value.replace(service_address, f"127.0.0.1:{self.comm_port}")
            return value.replace("0.0.0.0", "127.0.0.1")

        variables = {entry["name"]: localize_value(entry["value"]) for entry in container["env"]}
        assert ".svc" not in variables.get("DASK_SCHEDULER_ADDRESS", "")
        program, *arguments = (
            re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], localize_value(argument))
            for argument in container["args"]
        )
        command = SCRIPTS_DIRECTORY / program, *arguments, *extra_arguments
        process = self._stack.enter_context(run_process(*command, env=os.environ | variables))
        self.processes.append(process)

    def read_scheduler_route(self, path):
        with urlopen(f"http://127.0.0.1:{self.http_port}{path}", timeout=30) as response:
            return response.read()

    def _get_scheduler_pod(self):
        if "services" not in self.objects:
            return None
        [container] = self.objects["daskclusters"]["spec"]["scheduler"]["spec"]["containers"]
        status = {"phase": "Running"}
        if container["image"] == MISSING_IMAGE:
            state = {"waiting": {"reason": "ImagePullBackOff"}}
            status["containerStatuses"] = [{"image": MISSING_IMAGE, "state": state}]
        else:
            with suppress(OSError):
                self.read_scheduler_route(container["readinessProbe"]["httpGet"]["path"])
                conditions = "Ready", "ContainersReady"
                status["conditions"] = [{"type": name, "status": "True"} for name in conditions]
        return {"metadata": {"name": "scheduler", "namespace": NAMESPACE}, "status": status}

    def delete_cluster(self):
        self.objects.clear()
        self._stack.close()


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        path = urlsplit(self.path).path
        if path.rstrip("/") == "/version":
            result = {"gitVersion": "v1.33.0"}
        else:
            kind, *name = path.partition(f"/namespaces/{NAMESPACE}/")[2].split("/")
            result = self.server.kubernetes.handle_request(self.command, kind, body)
            if self.command == "GET" and not name:
                result = {"metadata": {}, "items": [result] if result else []}
        self.send_response(404 if result is None else 200)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(json.dumps(result or {"message": "not found"}).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = handle_request

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_kubernetes(directory):
    """Yield a `LocalKubernetes`. Its kubeconfig file is `directory / "kubeconfig"`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.kubernetes = LocalKubernetes(directory)
        context = {"cluster": "local", "user": "local", "namespace": NAMESPACE}
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        config = {
            "current-context": "local",
            "contexts": [{"name": "local", "context": context}],
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": "test"}}],
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.kubernetes
        finally:
            server.shutdown()
            server.kubernetes.delete_cluster()
