#!/bin/bash
set -e
echo hello >/tmp/job
mv /tmp/job /queue
until [ -s /done/job ]; do sleep 0.1; done
