"""The only HTTP routes of a scheduler on Kubernetes. They are read-only.

The Dask operator has no TLS key, so it needs HTTP to scale a cluster and to delete an idle one.
Dask's own API module would also let anyone retire workers.
"""

from distributed.http import health
from distributed.http.scheduler import api

_OPERATOR_PATHS = ("/api/v1/adaptive_target", "/api/v1/check_idle")

# Dask reads this name from each module in `distributed.scheduler.http.routes`.
routes = [*health.routes, *(route for route in api.routes if route[0] in _OPERATOR_PATHS)]
