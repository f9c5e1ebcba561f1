# Untested: no Docker engine was at hand.
#
#   docker build -t firstword .
#   docker run -p 127.0.0.1:8000:8000 -v firstword:/home/user/.cache firstword serve MODEL
FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python -m venv /opt/firstword && /opt/firstword/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/firstword /opt/firstword
RUN useradd --create-home user && install -d -o user /home/user/.cache
USER user
# Within the container. `docker run -p` decides who can reach it.
ENV PATH=/opt/firstword/bin:$PATH FIRSTWORD_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["firstword"]
CMD ["--help"]
