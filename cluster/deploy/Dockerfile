# From the repository's root: docker build -f cluster/deploy/Dockerfile -t fastpyr:0.2.0 .
FROM python:3.15-slim
RUN --mount=target=/source,rw pip install --no-cache-dir "/source[s3,video,heic,tiff]"
RUN useradd --create-home fastpyr
USER fastpyr
WORKDIR /home/fastpyr
CMD ["fastpyr", "--help"]
