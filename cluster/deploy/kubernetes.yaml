# fastpyr detect ... --cluster kubernetes.yaml
type: kubernetes
workers: 256 # or {minimum: 8, maximum: 256}

# The rest goes to dask_kubernetes.operator.KubeCluster.
name: fastpyr # a prefix: each job gets its own cluster
image: fastpyr:0.2.0 # built from the Dockerfile beside this file, and pushed to your registry
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {cpu: "1", memory: 2Gi}
