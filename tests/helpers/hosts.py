"""Several hosts on one machine: a Dask scheduler, three workers and an S3 server, all with TLS.

Each host has its own network namespace, host name and files. The calling process is the driver's
host, and must run under `ISOLATE`. All interfaces, files and processes then belong to private
namespaces, which the kernel removes when that process ends, however it ends.
"""

import datetime
import ipaddress
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import dask.config
import platformdirs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fastpyr.cluster.private_cluster import build_tls_environment
from tests.helpers import servers
from tests.helpers.servers import SCRIPTS_DIRECTORY, wait_until

ISOLATE = (
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
)
HOME = Path("/run/home")  # a different directory on each host
DISKS = Path("/run/disks")  # those directories, which only the driver's host sees
WORKERS = ("worker1", "worker2", "worker3")
ADDRESSES = {  # from a range that is reserved for documentation
    name: f"192.0.2.{number}"
    for number, name in enumerate(("driver", "storage", "scheduler", *WORKERS), start=1)
}
S3_PORT = 8333
SCHEDULER = f"tls://{ADDRESSES['scheduler']}:8786"
# The scheduler drops a silent worker after the shortest time that Dask allows. The worker keeps
# the default of 30 s, so it is still at work when its shards are given to others.
SCHEDULER_TIMEOUTS = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}
TLS_ENVIRONMENT = {
    "AWS_CA_BUNDLE": f"{HOME}/cert",
    "AWS_ENDPOINT_URL": f"https://{ADDRESSES['storage']}:{S3_PORT}",
} | build_tls_environment(HOME)


def find_missing_requirement():
    """Return the reason why this machine cannot run the hosts, or None."""
    for program in "weed", "ip", "setpriv", "unshare", "nsenter":
        if not shutil.which(program):
            return f"{program} is not installed; see .ci/install-seaweedfs and install-iproute2"
    script = "ip link add name switch type bridge && ip link add name port type veth"
    process = subprocess.run([*ISOLATE, "sh", "-c", script], capture_output=True, text=True)
    return f"cannot create network namespaces: {process.stderr}" if process.returncode else None


def run_command(command):
    subprocess.run(command.split(), check=True)


def write_certificate(directory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    storage_address = x509.IPAddress(ipaddress.ip_address(ADDRESSES["storage"]))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1)
        .not_valid_before(now)
        .not_valid_after(now + datetime.timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([storage_address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (directory / "cert").write_bytes(certificate.public_bytes(pem))
    (directory / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


class Hosts:
    def __init__(self):
        assert os.getpid() == 1, "this must run under ISOLATE"
        run_command("mount -t tmpfs none /run")
        HOME.mkdir()
        write_certificate(HOME)
        run_command("ip link set lo up")
        run_command("ip link add name switch up type bridge")
        run_command(f"ip address add {ADDRESSES['driver']}/24 dev switch")
        for host in "storage", "scheduler", *WORKERS:
            self._add_host(host)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ.update(servers.build_s3_environment(S3_PORT) | TLS_ENVIRONMENT)
        dask.config.refresh()
        self._gateway = None

    def _add_host(self, host):
        shutil.copytree(HOME, DISKS / host)
        run_command(f"ip netns add {host}")
        run_command(f"ip link add name {host} type veth peer name eth0 netns {host}")
        run_command(f"ip link set {host} master switch up")
        for command in (
            f"address add {ADDRESSES[host]}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            run_command(f"nsenter --net=/run/netns/{host} ip {command}")

    def _start_process(self, host, script, **variables):
        setup = (
            f"hostname {host}; mount --bind {DISKS / host} {HOME}; mount -t tmpfs none {DISKS}; "
            f"cd {HOME}"
        )
        namespaces = "nsenter", f"--net=/run/netns/{host}", "unshare", "--mount", "--uts"
        directories = dict.fromkeys(("HOME", "TMPDIR", "FASTPYR_CACHE_DIR"), str(HOME))
        path = f"{SCRIPTS_DIRECTORY}:{os.environ['PATH']}"
        with (DISKS / host / "log").open("a") as log:
            return subprocess.Popen(
                [*namespaces, "sh", "-ec", f"{setup}; {script}"],
                env=os.environ | directories | {"PATH": path, "OMP_NUM_THREADS": "1"} | variables,
                stdout=log,
                stderr=log,
            )

    def start_servers(self):
        """Start all servers, without waiting for them."""
        (DISKS / "storage/s3.json").write_text(json.dumps(servers.S3_CONFIG))
        self._start_weed(
            "server -filer -dir=. -ip=127.0.0.1 -master.telemetry=false "
            "-master.volumeSizeLimitMB=256 -volume.max=32"
        )
        options = "--no-dashboard --dashboard-address 127.0.0.1:0 --protocol tls --host"
        scheduler = f"dask scheduler {options} {ADDRESSES['scheduler']}"
        self._start_process("scheduler", scheduler, **SCHEDULER_TIMEOUTS)
        for host in WORKERS:
            worker = f"dask worker {SCHEDULER} --no-nanny --nthreads 1 {options} {ADDRESSES[host]}"
            # A worker exits when it loses its scheduler, so a service manager must restart it.
            self._start_process(host, f"while sleep 0.1; do {worker} || true; done")

    def _start_weed(self, arguments):
        # SeaweedFS puts sockets with fixed names in /tmp, where it may also be installed.
        open_program = 'exec 3<"$(command -v weed)"; mount -t tmpfs none /tmp'
        return self._start_process("storage", f"{open_program}; exec /proc/self/fd/3 {arguments}")

    def start_s3(self):
        """Start the S3 gateway, which holds no data itself, and wait until it listens."""
        self._gateway = self._start_weed(
            f"s3 -filer=127.0.0.1:8888 -ip.bind={ADDRESSES['storage']} -port={S3_PORT} "
            "-port.iceberg=0 -config=s3.json -cert.file=cert -key.file=key"
        )
        address = ADDRESSES["storage"], S3_PORT
        wait_until(lambda: socket.create_connection(address, 5).close() is None)

    def stop_s3(self):
        self._gateway.kill()
        self._gateway.wait()

    def disconnect_host(self, host):
        """Drop all packets to and from `host`, whose own interface stays up."""
        run_command(f"ip link set {host} nomaster")

    def reconnect_host(self, host):
        run_command(f"ip link set {host} master switch")

    def copy_kernel_cache(self):
        root = os.environ.get("FASTPYR_CACHE_DIR") or platformdirs.user_cache_dir("fastpyr")
        for host in WORKERS:
            ignore = shutil.ignore_patterns("tmp*")  # files that another process is writing
            shutil.copytree(Path(root, "kernels"), DISKS / host / "kernels", ignore=ignore)

    def format_logs(self, line_count=15):
        return "\n".join(
            f"{path.parent.name}: {line}"
            for path in sorted(DISKS.glob("*/log"))
            for line in path.read_text(errors="replace").splitlines()[-line_count:]
        )
