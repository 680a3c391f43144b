"""Debian's own nginx and PostgreSQL, installed by a Dockerfile, for an ordinary user."""

import os
import shutil

import pytest

DOCKERFILE = """FROM {debian} AS packages
RUN echo 'deb [trusted=yes] file:/debs ./' >/etc/apt/sources.list && rm -f /etc/apt/*/*.sources
ENV DEBIAN_FRONTEND=noninteractive
RUN --mount=source=debs,target=/debs apt-get update && apt-get install -y postgresql nginx-light

FROM packages AS db
USER postgres
RUN cd /etc/postgresql/*/main && echo "listen_addresses = '*'" >>postgresql.conf \\
 && echo 'host all all all trust' >>pg_hba.conf
HEALTHCHECK CMD pg_isready
CMD exec /usr/lib/postgresql/*/bin/postgres -D /etc/postgresql/*/main

FROM packages AS web
COPY <<E /var/www/html/index.html
served
E
CMD ["nginx", "-g", "daemon off;"]
"""
COMPOSE = """
services:
  db: {build: {target: db}, volumes: [data:/var/lib/postgresql], networks: [back]}
  web: {build: ., healthcheck: {test: curl -f localhost}}
  client:
    build: {target: packages}
    networks: [default, back]
    depends_on: {db: {condition: service_healthy}, web: {condition: service_healthy}}
networks: {back: {internal: true}}
volumes: {data: }
"""


@pytest.mark.usefixtures("peers")
def test_a_web_server_a_database_and_a_client(builds):
    shutil.copytree(os.environ["SANDBOXER_TEST_PACKAGES"], builds.context / "debs")
    builds.write(DOCKERFILE.format(debian=os.environ["SANDBOXER_TEST_DEBIAN"]))
    assert builds.output("nginx; curl -s localhost") == "served\n"

    assert builds.up(COMPOSE, "--allow=allowed.test")["warnings"] == []
    sql = "psql -qAt -h db -U postgres -c"
    assert builds.sh("client", f"{sql} \"create table t as select '$(curl -sf web)'\"") == ""
    assert builds.sh("web", f"{sql} 'select 1'") is None
    builds.json("stop", "g-db")
    builds.json("resume", "g-db")
    assert builds.sh("client", f"until {sql} 'table t'; do sleep 0.1; done") == "served\n"
