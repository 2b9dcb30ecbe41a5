"""`--cluster FILE`: a cluster described in YAML, started for one job."""

import shlex
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import dask.config
import yaml
from distributed import Security

from fastpyr.cluster.private_cluster import SchedulerWithoutHttp
from fastpyr.errors import InputError

# type -> the extra that installs it, its module and its class
CLUSTER_TYPES = {
    name.lower(): ("jobqueue", "dask_jobqueue", f"{name}Cluster")
    for name in ("SLURM", "PBS", "SGE", "LSF", "HTCondor", "OAR", "Moab")
} | {"kubernetes": ("kubernetes", "fastpyr.cluster.kubernetes", "PrivateKubeCluster")}
MAX_FILE_BYTES = 1 << 20
# `dask worker` has no option for this. It is source code, since a worker may lack fastpyr, or run
# another Python version, which pickled bytecode would crash.
STOP_HTTP_SERVER = "dask_setup = lambda worker: worker.http_server.stop()"


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """YAML reads `12:00:00` as the number 43200, which SLURM would take for minutes."""

    def construct_integer(self, node: Any) -> Any:
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


class Deployment(NamedTuple):
    kind: str
    workers: int | dict[str, int]  # a count, or a minimum and a maximum
    settings: dict[str, Any]  # arguments of the cluster class


def read_deployment(path: str) -> Deployment:
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a cluster file")
    try:
        settings = yaml.load(Path(path).read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    kind = settings.pop("type", None) if isinstance(settings, dict) else None
    if not isinstance(kind, str) or kind.lower() not in CLUSTER_TYPES:
        raise InputError(f"{path} needs a `type`, one of {', '.join(CLUSTER_TYPES)}")
    match workers := settings.pop("workers", None):
        case int() if workers > 0:
            pass
        case {"minimum": int(minimum), "maximum": int(maximum)} if 0 < minimum <= maximum:
            workers = {"minimum": minimum, "maximum": maximum}
        case _:
            raise InputError(
                f"{path} needs `workers`: a number, or a `minimum` and a `maximum`, each at least 1"
            )
    arguments = {str(key).replace("-", "_"): value for key, value in settings.items()}
    return Deployment(kind.lower(), workers, arguments)


def _create_tls_keys(resources: ExitStack) -> Security:
    """Write TLS keys below the working directory, where only the user's batch jobs read them."""
    directory = resources.enter_context(TemporaryDirectory(prefix=".fastpyr-keys-", dir=Path.cwd()))
    security = Security.temporary()
    paths = {"cert": f"{directory}/cert.pem", "key": f"{directory}/key.pem"}
    Path(paths["cert"]).write_text(security.tls_client_cert)
    Path(paths["key"]).write_text(security.tls_client_key)
    roles = "client", "scheduler", "worker"
    key_files = {f"tls_{role}_{part}": path for role in roles for part, path in paths.items()}
    return Security(require_encryption=True, tls_ca_file=paths["cert"], **key_files)


async def _submit_trial_job(cluster: Any) -> None:
    """Raise if the batch system refuses jobs. Dask would only log that, and wait forever."""
    options = cluster.new_spec["options"] | {"name": "fastpyr-trial"}
    job = cluster.job_cls(cluster.scheduler_address, **options)
    await job
    await job.close()


def _secure_batch_settings(kind: str, settings: dict[str, Any], resources: ExitStack) -> None:
    """Require TLS with keys made for this job, since workers connect over the network.

    Dask's HTTP servers have no authentication. Only the scheduler's runs, if the file asks for it.
    """
    options = settings.setdefault("scheduler_options", {})
    if "dashboard_address" not in options:
        options["dashboard"] = False
        settings["scheduler_cls"] = SchedulerWithoutHttp
    if "security" not in settings:
        settings["security"] = _create_tls_keys(resources)
    config_key = f"jobqueue.{settings.get('config_name', kind)}.worker-extra-args"
    arguments = settings.get("worker_extra_args", dask.config.get(config_key, None)) or []
    settings["worker_extra_args"] = [*arguments, "--preload", shlex.quote(STOP_HTTP_SERVER)]


def start_deployment(path: str, resources: ExitStack) -> Any:
    """Start the cluster that the file at `path` describes. `resources` will close it."""
    kind, workers, settings = read_deployment(path)
    extra, module, name = CLUSTER_TYPES[kind]
    try:
        cluster_class = getattr(import_module(module), name)
    except ImportError as error:
        raise InputError(f"a {kind} cluster needs `pip install 'fastpyr[{extra}]'`") from error
    if extra == "jobqueue":
        _secure_batch_settings(kind, settings, resources)
    try:
        cluster = resources.enter_context(cluster_class(**settings))
        if extra == "jobqueue":
            cluster.sync(_submit_trial_job, cluster)
    except Exception as error:  # each of these libraries has its own exception types
        cause = " ".join(str(error).split())
        raise InputError(f"cannot start the cluster of {path}: {cause}") from error
    if isinstance(workers, int):
        cluster.scale(workers)
    else:
        cluster.adapt(**workers)
    return cluster
