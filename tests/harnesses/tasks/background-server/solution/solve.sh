#!/bin/bash
set -e
nohup python3 -m http.server -d /srv/site 80 >/dev/null 2>&1 &
until curl -s 127.0.0.1 >/dev/null; do sleep 0.1; done
