# DATA=/my/data docker compose -f cluster/deploy/compose.yaml run --rm job \
#     fastpyr detect /data/photos -o /data/found --scheduler tcp://scheduler:8786
#
# No port is published: whoever reaches a Dask scheduler can run code on its workers.
x-fastpyr: &fastpyr
  image: fastpyr:0.2.0
  build: {context: ../.., dockerfile: cluster/deploy/Dockerfile}
  user: "${OWNER:-1000:1000}"
  volumes: ["${DATA:?set DATA to the folder with your images}:/data"]

services:
  scheduler:
    <<: *fastpyr
    command: dask scheduler --no-dashboard --dashboard-address 127.0.0.1:8787
  worker:
    <<: *fastpyr
    command: dask worker tcp://scheduler:8786 --nthreads 1 --no-dashboard
    depends_on: [scheduler]
    restart: on-failure
    deploy: {replicas: "${WORKERS:-4}"}
  job:
    <<: *fastpyr
    profiles: [job]
    depends_on: [worker]
